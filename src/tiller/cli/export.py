from dataclasses import dataclass
from pathlib import Path

import tyro

from tiller.cli._shared import parse
from tiller.exporting import export
from tiller.runs.registry import import_named


@dataclass
class Arguments:
    """Write a run's policy as one file that runs without Tiller. It is checked against the policy first."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    to: Path
    """A new .onnx or .pt2 file."""
    member: str | None = None
    """One member of a team. By default each gets a file, with its name in the file's."""
    action_mask: bool | None = None
    """Whether the legal actions are an input. By default they are if the run saw masks."""
    opset: int | None = None
    """ONNX's operator set. By default 18, the oldest that can be written."""
    agent: str | None = None
    """module:Config, for a run of your own agent."""
    encoder: str | None = None
    """module:name, for a run with your own encoder."""


def main(argv: list[str]) -> None:
    given = vars(parse(Arguments, "export", argv))
    for path in export(**given | {name: import_named(given[name]) for name in ("agent", "encoder")}):
        print(f"Wrote {path}, which acts as the policy does.")
