from dataclasses import dataclass
from pathlib import Path

import tyro

from tiller import evaluate
from tiller.cli._shared import parse, print_result, run_from_snapshot
from tiller.core.messages import counted
from tiller.runs.registry import import_named


@dataclass
class Arguments:
    """Score a run's policy in a simulator."""

    run: tyro.conf.Positional[Path]
    """The run's folder."""
    env: str | None = None
    """An environment, named as for train. By default the one the run was trained with."""
    episodes: int = 10
    """How many episodes to play."""
    seed: int = 0
    """Episode i is seeded with this plus i."""
    random_members: tuple[str, ...] = ()
    """Members of a team, or groups such as adversary, that act at random instead."""
    video: Path | None = None
    """A new .mp4 or .gif file, for a film of the first episode."""
    from_snapshot: bool = False
    """Execute the source that the run keeps, in place of the installed code. Only for runs that you trust."""
    json: bool = False
    """Print one JSON object."""
    agent: str | None = None
    """module:Config, for a run of your own agent."""
    encoder: str | None = None
    """module:name, for a run with your own encoder."""


def main(argv: list[str]) -> None:
    given = parse(Arguments, "eval", argv)
    if given.from_snapshot:
        run_from_snapshot(given.run, "eval", argv)
    print_result(
        lambda: evaluate.eval(
            given.run,
            env=given.env,
            episodes=given.episodes,
            seed=given.seed,
            random_members=given.random_members,
            video=given.video,
            agent=import_named(given.agent),
            encoder=import_named(given.encoder),
        ),
        given.json,
        _as_text,
    )


def _as_text(score: evaluate.Evaluation) -> str:
    episodes = counted(score.episodes, "episode")
    whole = f"Mean return {score.mean_return:,.6g}, deviation {score.std_return:,.4g}, over {episodes}."
    whole += "" if score.success_rate is None else f" Success rate {score.success_rate:.1%}."
    return "\n".join([whole, *(f"  {name}: {mean:,.6g}" for name, mean in score.member_returns.items())])
