from dataclasses import dataclass
from pathlib import Path

import tyro

from tiller.cli._shared import parse
from tiller.runs import report


@dataclass
class Arguments:
    """Draw runs as one self-contained HTML page. Runs that differ only in their seed are grouped."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """The runs' folders."""
    to: Path | None = None
    """The page to write. By default report.html, in the folder of a single run and otherwise here."""


def main(argv: list[str]) -> None:
    given = parse(Arguments, "report", argv)
    print(f"The report is {report(*given.runs, to=given.to)}.")
