"""Whole episodes, played side by side."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from tiller.core import Experience, Policy, TillerError, preserve_rng, seed_everything, team_members
from tiller.core.trees import Array
from tiller.envs.collector import Collector, make_vector_env
from tiller.envs.making import EnvSource, require_fit
from tiller.envs.task_adapter import adapted
from tiller.optim import Bundle

_SIDE_BY_SIDE = 32
MAX_EPISODE_STEPS = 100_000


@contextlib.contextmanager
def acting(policy: Policy) -> Iterator[torch.device | None]:
    """Hold a policy in eval mode, without gradients. Yields its device."""
    with Bundle(policy=policy).eval_mode(), torch.no_grad():
        yield policy_device(policy)


def policy_device(policy: Policy) -> torch.device | None:
    return next((tensor.device for tensor in cast(torch.nn.Module, policy).state_dict().values()), None)


class Scores(NamedTuple):
    returns: list[float]
    member_returns: dict[str, list[float]]
    successes: list[bool | None]
    """None for an episode in which the environment never spoke of success."""


def play_episodes(
    policy: Policy, env: EnvSource, episodes: int, seed: int = 0, *, max_steps: int = MAX_EPISODE_STEPS
) -> list[float]:
    """The returns of a policy's best actions, where episode i is seeded `seed` + i.

    A team's return is the mean over its members. An episode that passes `max_steps` is cut there, with a warning.
    The global generators are left as they were.
    """
    return score_episodes(policy, env, episodes, seed, max_steps=max_steps).returns


def score_episodes(
    policy: Policy, env: EnvSource, episodes: int, seed: int = 0, *, max_steps: int = MAX_EPISODE_STEPS
) -> Scores:
    """As `play_episodes`, with the returns of each member of a team too."""
    if episodes < 1:
        raise TillerError(f"The number of episodes must be at least 1, got {episodes}.")
    rows, successes = list[list[float]](), list[bool | None]()
    with preserve_rng(), acting(policy := adapted(policy, env)) as device:
        seed_everything(seed)
        require_fit(policy.specs, env)
        while (count := min(episodes - len(rows), _SIDE_BY_SIDE)) > 0:
            with contextlib.closing(make_vector_env(env, count)) as envs:
                earned, succeeded = _play(Collector(envs, policy, seed + len(rows), device), max_steps)
            rows, successes = rows + earned, successes + succeeded
    returns, *of_members = map(list, zip(*rows, strict=True))
    return Scores(returns, dict(zip(team_members(policy.specs), of_members, strict=True)), successes)


def success_rate(successes: Sequence[bool | None]) -> float | None:
    """None if the environment never spoke of success. Some speak of it only when it comes."""
    return None if set(successes) <= {None} else successes.count(True) / len(successes)


def first_episodes(
    collector: Collector, max_steps: int, *, explore: bool = False
) -> Iterator[tuple[Experience, Array]]:
    """Step until every environment has ended one episode. Each step comes with the flags of those still in it."""
    running = np.ones(collector.num_envs, dtype=bool)
    for _ in range(max_steps):
        step = collector.step(explore=explore)
        yield step, running
        running = running & ~(step.terminated | step.truncated)
        if not running.any():
            return
    warnings.warn(f"{running.sum()} episodes had not ended after {max_steps:,} steps, and were cut.", stacklevel=5)


def _play(collector: Collector, max_steps: int) -> tuple[list[list[float]], list[bool | None]]:
    """For each episode, its return and then those of any members; and the last word on its success."""
    members = len(team_members(collector.policy.specs))
    returns = np.zeros((collector.num_envs, 1 + members))
    successes: dict[int, bool] = {}
    for step, running in first_episodes(collector, max_steps):
        successes |= {i: flag for i, flag in collector.successes.items() if running[i]}
        returns[running, 0] += step.reward[running]
        if members:
            returns[running, 1:] += step.next_observation["rewards"][running]
    return returns.tolist(), list(map(successes.get, range(collector.num_envs)))
