"""Parsing and printing that the commands share."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import tyro

T = TypeVar("T")


def parse(arguments: type[T], command: str, argv: list[str], default: Any = tyro.MISSING_NONPROP) -> T:
    return tyro.cli(arguments, args=argv, prog=f"tiller {command}", default=default, config=_style(default))


def parse_known(arguments: type[T], argv: list[str], default: Any = tyro.MISSING_NONPROP) -> T:
    """Only the flags that `arguments` has. Any others, and --help, are passed over."""
    options = {"add_help": False, "return_unknown_args": True, "default": default, "config": _style(default)}
    return tyro.cli(arguments, args=argv, **options)[0]


def _style(default: Any) -> tuple[Any, ...]:
    # A config file may turn a switch on, and then there must be a flag that turns it off.
    switched_on = any(getattr(default, name, False) for name in ("env_processes", "compile"))
    return () if switched_on else (tyro.conf.FlagCreatePairsOff,)


def run_from_snapshot(run: Path, command: str, argv: list[str]) -> NoReturn:
    from tiller.runs import run_snapshot

    flags = [word for word in argv if word.replace("_", "-") != "--from-snapshot"]
    raise SystemExit(run_snapshot(run, [command, *flags]))


def say_once(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(line)


def print_result(compute: Callable[[], Any], as_json: bool, as_text: Callable[[Any], str]) -> None:
    # An environment may print, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        result = compute()
    print(json.dumps(dataclasses.asdict(result)) if as_json else as_text(result))
