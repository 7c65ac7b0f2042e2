from dataclasses import dataclass, field
from pathlib import Path

import tyro

from tiller.cli._shared import parse, print_result
from tiller.data import Columns, Inspection, inspect


@dataclass
class Arguments:
    """Show what a log holds, and every guess made in reading it."""

    path: tyro.conf.Positional[Path]
    """A CSV, D4RL or d3rlpy 1.x file, or a Minari folder."""
    json: bool = False
    """Print one JSON object."""
    columns: Columns = field(default_factory=Columns)


def main(argv: list[str]) -> None:
    given = parse(Arguments, "inspect", argv)
    print_result(lambda: inspect(given.path, columns=given.columns), given.json, _as_text)


def _as_text(log: Inspection) -> str:
    lines = [
        f"Episodes      {log.episodes:,} ({log.terminated:,} terminated, {log.truncated:,} truncated)",
        f"Steps         {log.steps:,}",
        f"Return        mean {log.mean_return:,.6g}, from {log.min_return:,.6g} to {log.max_return:,.6g}",
        f"Observation   {log.observation}",
        f"Action        {log.action}",
    ]
    lines += [f"Read as {part.replace('_', ' ')}: {', '.join(names)}" for part, names in log.columns.items()]
    return "\n".join(lines + [f"Warning: {warning}" for warning in log.warnings])
