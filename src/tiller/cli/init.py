from dataclasses import dataclass, field
from pathlib import Path

import tyro

from tiller.cli._shared import parse, print_result
from tiller.data import Columns, Draft, init


@dataclass
class Arguments:
    """Draft a task file from a plant's export, for you to check and edit."""

    path: tyro.conf.Positional[str]
    """The log: a file, a folder or a pattern."""
    to: Path = Path("task.toml")
    """The new task file."""
    json: bool = False
    """Print one JSON object."""
    columns: Columns = field(default_factory=Columns)


def main(argv: list[str]) -> None:
    given = parse(Arguments, "init", argv)
    print_result(lambda: init(given.path, to=given.to, columns=given.columns), given.json, _as_text)


def _as_text(draft: Draft) -> str:
    lines = [f"Warning: {warning}" for warning in draft.warnings]
    lines += [f"Wrote {draft.path}. Check these guesses in it:", *(f"  {guess}" for guess in draft.guesses)]
    return "\n".join([*lines, f"Then see what it keeps: tiller inspect LOG --task {draft.path}"])
