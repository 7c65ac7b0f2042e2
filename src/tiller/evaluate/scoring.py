"""Seeded evaluation in a simulator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiller.core import AgentConfig, EncoderFactory, Policy
from tiller.envs.episodes import score_episodes
from tiller.envs.making import EnvSource
from tiller.evaluate.opponents import PartlyRandom
from tiller.evaluate.subjects import policy_and_env
from tiller.training.hardware import use_threads
from tiller.training.run import RunSource


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Undiscounted returns, with their mean and population deviation. A team's is the mean over its members."""

    mean_return: float
    std_return: float
    episodes: int
    returns: list[float]
    member_returns: dict[str, float]
    """For a team, the mean return of each member."""


def eval(
    run: RunSource | Policy,
    *,
    env: EnvSource | None = None,
    episodes: int = 10,
    seed: int = 0,
    random_members: Sequence[str] = (),
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Evaluation:
    """Score a run, or a policy, over `episodes` episodes, where episode i is seeded `seed` + i.

    `env` defaults to the one the run was trained with, and gets the run's `EnvOptions`.
    `random_members` names members of a team, or groups such as "adversary", that act at random instead.
    `agent` and `encoder` are as for `load_policy`.
    """
    policy, world = policy_and_env(run, env, agent, encoder)
    if random_members:
        policy = PartlyRandom(policy, random_members)
    with use_threads(1):  # Batches this small gain nothing from more, and the score then has one value on a machine.
        returns, of_members = score_episodes(policy, world, episodes, seed)
    return Evaluation(
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns)),
        episodes=episodes,
        returns=returns,
        member_returns={name: float(np.mean(earned)) for name, earned in of_members.items()},
    )
