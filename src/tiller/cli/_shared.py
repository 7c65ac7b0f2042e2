"""Parsing and printing that the commands share."""

import contextlib
import dataclasses
import json
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import tyro

from tiller.core import TillerError

T = TypeVar("T")


def parse(arguments: type[T], command: str, argv: list[str]) -> T:
    return tyro.cli(arguments, args=argv, prog=f"tiller {command}", config=(tyro.conf.FlagCreatePairsOff,))


def import_named(reference: str | None) -> Any:
    """The object that "module:Name" refers to."""
    try:
        return reference and pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise TillerError(f"Cannot import '{reference}' as module:Name: {error}") from None


def print_result(compute: Callable[[], Any], as_json: bool, as_text: Callable[[Any], str]) -> None:
    # An environment may print, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        result = compute()
    print(json.dumps(dataclasses.asdict(result)) if as_json else as_text(result))
