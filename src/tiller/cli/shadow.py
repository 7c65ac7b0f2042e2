from dataclasses import dataclass, field
from pathlib import Path

import tyro

from tiller.cli._shared import parse, print_result, take_logs
from tiller.data import Columns
from tiller.runs.registry import with_own_code
from tiller.shadowing import Shadow, shadow
from tiller.shadowing.results import facts


@dataclass
class Arguments:
    """Run a policy beside a plant's log that it did not control, and check that the plant has not changed."""

    run: tyro.conf.Positional[Path]
    """The folder of a run with a task."""
    data: str
    """The plant's log: a file, a folder or a pattern, or several of them."""
    to: Path | None = None
    """An HTML page of trends to write."""
    model: Path | None = None
    """The model to check the plant against. By default the run's own, or else one fitted to the run's logs."""
    task: str | None = None
    """A task file, for a log with other columns. By default the run's own."""
    json: bool = False
    """Print one JSON object."""
    agent: str | None = None
    """module:Config, for a run of your own agent."""
    encoder: str | None = None
    """module:name, for a run with your own encoder."""
    columns: Columns = field(default_factory=Columns)


def main(argv: list[str]) -> None:
    flags, logs = take_logs(argv)
    given = vars(parse(Arguments, "shadow", flags))
    given["data"], as_json = logs or given["data"], given.pop("json")
    print_result(lambda: shadow(**with_own_code(given)), as_json, _as_text)


def _as_text(found: Shadow) -> str:
    rows = facts(found)
    width = max(len(heading) for heading, _ in rows)
    lines = [f"{heading:{width}}  {words}" for heading, words in rows]
    return "\n".join(lines + [f"\nWarning: {warning}" for warning in found.warnings])
