from dataclasses import dataclass
from pathlib import Path

import tyro

from tiller import evaluate
from tiller.cli._shared import parse, print_result
from tiller.core.messages import counted
from tiller.runs.registry import import_named


@dataclass(kw_only=True)
class Arguments:
    """Record a policy's episodes as a Minari dataset."""

    run: tyro.conf.Positional[str]
    """The run's folder, or the word random."""
    episodes: int
    """How many episodes to record."""
    to: Path
    """The dataset's folder, which must be new or empty."""
    env: str | None = None
    """A Gymnasium id. By default the one the run was trained with."""
    seed: int = 0
    """Episode i is seeded with this plus i."""
    explore: bool = False
    """Act as in training, with noise, and not by the best action."""
    json: bool = False
    """Print one JSON object."""
    agent: str | None = None
    """module:Config, for a run of your own agent."""
    encoder: str | None = None
    """module:name, for a run with your own encoder."""


def main(argv: list[str]) -> None:
    given = parse(Arguments, "collect", argv)
    print_result(
        lambda: evaluate.collect(
            given.run,
            given.env,
            episodes=given.episodes,
            to=given.to,
            seed=given.seed,
            explore=given.explore,
            agent=import_named(given.agent),
            encoder=import_named(given.encoder),
        ),
        given.json,
        lambda log: (
            f"Wrote {counted(log.episodes, 'episode')} and {counted(log.steps, 'step')} to {log.path}."
            f" Mean return {log.mean_return:,.6g}."
        ),
    )
