from dataclasses import dataclass, field
from pathlib import Path

import tyro

from tiller import evaluate
from tiller.cli._shared import parse, print_result
from tiller.data import Columns
from tiller.runs.registry import with_own_code


@dataclass
class Arguments:
    """Measure how well a run's world model predicts from actions alone."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    env: str | None = None
    """A Gymnasium id to play fresh episodes in. By default the one the run was trained with."""
    data: Path | None = None
    """Logs to predict, in place of fresh episodes."""
    task: str | None = None
    """A task file to read the logs with. By default the run's own."""
    episodes: int = 10
    """How many fresh episodes to play."""
    seed: int = 0
    """Seeds the episodes, and the choice of stretches from them."""
    context: int = 5
    """Observations that the model sees first."""
    horizon: int = 15
    """Steps that it then predicts."""
    picture: Path | None = None
    """A new PNG file, for real frames above imagined ones."""
    json: bool = False
    """Print one JSON object."""
    agent: str | None = None
    """module:Config, for a run of your own agent."""
    encoder: str | None = None
    """module:name, for a run with your own encoder."""
    columns: Columns = field(default_factory=Columns)


def main(argv: list[str]) -> None:
    given = vars(parse(Arguments, "imagine", argv))
    as_json = given.pop("json")
    given = with_own_code(given)
    print_result(lambda: evaluate.imagine(**given), as_json, _table)


def _table(found: evaluate.Prediction) -> str:
    rows = zip(found.observation_error, found.unchanged_error, found.reward_error, found.windows, strict=True)
    lines = [
        f"{ahead:11}{model:13.4f}{unchanged:14.4f}{reward:10.4g}{windows:9}"
        for ahead, (model, unchanged, reward, windows) in enumerate(rows, 1)
    ]
    return "\n".join(["Root mean square errors", "steps ahead  observation  if unchanged    reward  windows", *lines])
