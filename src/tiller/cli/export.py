from dataclasses import dataclass
from pathlib import Path

import tyro

from tiller.cli._shared import parse
from tiller.exporting import export
from tiller.exporting.source.files import SOURCE, source_paths
from tiller.runs.registry import with_own_code


@dataclass
class Arguments:
    """Write a run's policy as a file that runs without Tiller. It is checked against the policy first."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    to: Path
    """A new .onnx, .pt2, .c or .st file."""
    member: str | None = None
    """One member of a team. By default each gets a file, with its name in the file's."""
    action_mask: bool | None = None
    """Whether the legal actions are an input. By default they are if the run saw masks."""
    guards: bool = False
    """Hold the action while a reading is bad or well outside the logs. A run with a task always does."""
    float32: bool = False
    """Take float32 inputs, and compute with no float64. C and Structured Text always do."""
    opset: int | None = None
    """ONNX's operator set, from 13 upwards. By default 18."""
    agent: str | None = None
    """module:Config, for a run of your own agent."""
    encoder: str | None = None
    """module:name, for a run with your own encoder."""


def main(argv: list[str]) -> None:
    given = vars(parse(Arguments, "export", argv))
    paths = export(**with_own_code(given))
    beside = {each for path in paths if path.suffix.lower() in SOURCE for each in source_paths(path)[1:]}
    for path in paths:
        print(f"Wrote {path}." if path in beside else f"Wrote {path}, which acts as the policy does.")
