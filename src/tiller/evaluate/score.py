"""Seeded evaluation in a simulator."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiller.core import AgentConfig, EncoderFactory, Policy, TillerError
from tiller.core.runtime.devices import use_threads
from tiller.envs.episodes import score_episodes, success_rate
from tiller.envs.making import EnvSource
from tiller.envs.video import record_video, require_recordable
from tiller.evaluate.inputs import policy_and_env
from tiller.evaluate.opponents import PartlyRandom
from tiller.runs.run import RunSource


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Undiscounted returns, with their mean and population deviation. A team's is the mean over its members."""

    mean_return: float
    std_return: float
    episodes: int
    returns: list[float]
    member_returns: dict[str, float]
    """For a team, the mean return of each member."""
    success_rate: float | None = None
    """The share of episodes whose last `is_success` or `success` in the info was true. None if there was none."""


def eval(
    run: RunSource | Policy,
    *,
    env: EnvSource | None = None,
    episodes: int = 10,
    seed: int = 0,
    random_members: Sequence[str] = (),
    video: str | os.PathLike[str] | None = None,
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Evaluation:
    """Score a run, or a policy, over `episodes` episodes, where episode i is seeded `seed` + i.

    `env` defaults to the one the run was trained with, and gets the run's `EnvOptions`.
    `random_members` names members of a team, or groups such as "adversary", that act at random instead.
    `video` names a new .mp4 or .gif file, for a film of the episode seeded `seed`.
    `agent` and `encoder` are as for `load_policy`.
    """
    policy, env_source = policy_and_env(run, env, agent, encoder)
    if random_members:
        policy = PartlyRandom(policy, random_members)
    if video is not None:
        if Path(video).exists():
            raise TillerError(f"{video} exists, and nothing is overwritten. Choose another --video.")
        require_recordable(env_source, Path(video).suffix.lower()[1:])
    with use_threads(1):  # Batches this small gain nothing from more, and the score then has one value on a machine.
        returns, of_members, successes = score_episodes(policy, env_source, episodes, seed)
        if video is not None:
            record_video(policy, env_source, video, seed)
    return Evaluation(
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns)),
        episodes=episodes,
        returns=returns,
        member_returns={name: float(np.mean(earned)) for name, earned in of_members.items()},
        success_rate=success_rate(successes),
    )
