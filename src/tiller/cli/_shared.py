"""Parsing and printing that the commands share."""

import contextlib
import dataclasses
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import tyro

from tiller.core.messages import listed, printable

if TYPE_CHECKING:
    from tiller.runs import Run

_log = logging.getLogger("tiller")
T = TypeVar("T")
_COUNT_FLAG = re.compile(r"--[\w.-]*(updates|steps|every|episodes|capacity)(?=$|=)")
_POWER = re.compile(r"\d{1,9}(\.\d+)?[eE]\+?\d\d?")


def parse(arguments: type[T], command: str, argv: list[str], default: Any = tyro.MISSING_NONPROP) -> T:
    return tyro.cli(
        arguments, args=_whole_numbers(argv), prog=f"tiller {command}", default=default, config=_style(default)
    )


def parse_known(arguments: type[T], argv: list[str], default: Any = tyro.MISSING_NONPROP) -> T:
    """Only the flags that `arguments` has. Any others, and --help, are passed over."""
    options = {"add_help": False, "return_unknown_args": True, "default": default, "config": _style(default)}
    return tyro.cli(arguments, args=_whole_numbers(argv), **options)[0]


def take_logs(argv: list[str]) -> tuple[list[str], list[str] | None]:
    """`argv` with one log after --data, which is all that the parser takes, and every log if there are several.

    The flag may have several words. A run among those is an argument of the command itself. As with any other flag,
    the last one given wins.
    """
    rest, logs, listing = list[str](), list[str](), False
    for word in (part for each in argv for part in (each.split("=", 1) if each.startswith("--data=") else [each])):
        if rest[-1:] == ["--data"] and not word.startswith("--"):
            if logs:
                _log.warning(f"A later --data replaces {listed(logs)}. To join logs, list them after one --data.")
            rest, logs, listing = [*rest[:-1], f"--data={word}"], [word], True
        elif listing := listing and not (word.startswith("-") or _is_run(word)):
            logs.append(word)
        else:
            rest.append(word)
    return rest, logs if len(logs) > 1 else None


def _is_run(word: str) -> bool:
    return any(os.path.isfile(Path(word, name)) for name in ("config.json", "manifest.json"))  # noqa: PTH113


def _whole_numbers(argv: list[str]) -> list[str]:
    """Writes out a count such as 1e4, which the parser would refuse."""
    words = [part for word in argv for part in (word.split("=", 1) if _COUNT_FLAG.match(word) else [word])]
    return [
        str(int(float(word)))
        if _COUNT_FLAG.fullmatch(flag) and _POWER.fullmatch(word) and not float(word) % 1
        else word
        for flag, word in itertools.pairwise(["", *words])
    ]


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


def say_finished(run: "Run") -> None:
    from tiller.runs.gains import describe_gains, pid_gains

    if run.config["agent"] == "pid":
        say_once(printable("\n".join(aligned(describe_gains(pid_gains(run))))))
    say_once(f"The run is in {run.path}.")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def print_result(compute: Callable[[], Any], as_json: bool, as_text: Callable[[Any], str]) -> None:
    # An environment may print, and standard output is for the result alone.
    with contextlib.redirect_stdout(sys.stderr):
        result = compute()
    print(json.dumps(dataclasses.asdict(result)) if as_json else printable(as_text(result)))
