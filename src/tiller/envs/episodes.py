"""Whole episodes, played side by side."""

import contextlib
import warnings
from collections.abc import Iterator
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
    rows: list[list[float]] = []
    with preserve_rng(), acting(policy := adapted(policy, env)) as device:
        seed_everything(seed)
        require_fit(policy.specs, env)
        while (count := min(episodes - len(rows), _SIDE_BY_SIDE)) > 0:
            with contextlib.closing(make_vector_env(env, count)) as envs:
                rows += _returns(Collector(envs, policy, seed + len(rows), device), max_steps)
    returns, *of_members = map(list, zip(*rows, strict=True))
    return Scores(returns, dict(zip(team_members(policy.specs), of_members, strict=True)))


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


def _returns(collector: Collector, max_steps: int) -> list[list[float]]:
    """For each episode, its return and then those of any members."""
    members = len(team_members(collector.policy.specs))
    returns = np.zeros((collector.num_envs, 1 + members))
    for step, running in first_episodes(collector, max_steps):
        returns[running, 0] += step.reward[running]
        if members:
            returns[running, 1:] += step.next_observation["rewards"][running]
    return returns.tolist()
