from dataclasses import dataclass, field

import tyro

from tiller.cli._shared import parse, print_result
from tiller.core.wording import listed
from tiller.data import Columns, Inspection, inspect


@dataclass
class Arguments:
    """Show what a log holds, and every guess made in reading it."""

    path: tyro.conf.Positional[str]
    """The logs: a file, a folder, a pattern or a Minari id."""
    json: bool = False
    """Print one JSON object."""
    columns: Columns = field(default_factory=Columns)


def main(argv: list[str]) -> None:
    given = parse(Arguments, "inspect", argv)
    print_result(lambda: inspect(given.path, columns=given.columns), given.json, _as_text)


def _as_text(log: Inspection) -> str:
    lines = [
        f"Episodes      {log.episodes:,} ({log.terminated:,} terminated, {log.truncated:,} truncated)",
        f"Steps         {log.steps:,} ({log.min_length:,} to {log.max_length:,} an episode)",
        f"Return        mean {log.mean_return:,.6g}, from {log.min_return:,.6g} to {log.max_return:,.6g}",
        f"Observation   {log.observation}",
        f"Action        {log.action}",
    ]
    lines += [f"Read as {part.replace('_', ' ')}: {listed(names, 64)}" for part, names in log.columns.items()]
    width = max(map(len, ["Range of", *log.ranges]))
    lines += ["", f"{'Range of':{width}} {'from':>12} {'to':>12}"]
    lines += [f"{name:{width}} {low:12.6g} {high:12.6g}" for name, (low, high) in log.ranges.items()]
    return "\n".join(lines + [f"\nWarning: {warning}" for warning in log.warnings])
