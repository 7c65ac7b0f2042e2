"""Whole episodes, played side by side."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch

from tiller.core import Policy, TillerError, preserve_rng, seed_everything
from tiller.envs.collector import Collector, make_vector_env
from tiller.envs.making import EnvSource, require_fit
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


def play_episodes(
    policy: Policy, env: EnvSource, episodes: int, seed: int = 0, *, max_steps: int = MAX_EPISODE_STEPS
) -> list[float]:
    """The returns of a policy's best actions, where episode i is seeded `seed` + i.

    An episode that passes `max_steps` is cut there, with a warning. The global generators are left as they were.
    """
    if episodes < 1:
        raise TillerError(f"The number of episodes must be at least 1, got {episodes}.")
    returns: list[float] = []
    with preserve_rng(), acting(policy) as device:
        seed_everything(seed)
        require_fit(policy.specs, env)
        while (count := min(episodes - len(returns), _SIDE_BY_SIDE)) > 0:
            with contextlib.closing(make_vector_env(env, count)) as envs:
                returns += _play_together(Collector(envs, policy, seed + len(returns), device), max_steps)
    return returns


def _play_together(collector: Collector, max_steps: int) -> list[float]:
    returns, running = np.zeros(collector.envs.num_envs), np.ones(collector.envs.num_envs, dtype=bool)
    for _ in range(max_steps):
        step = collector.step(explore=False)
        returns += np.where(running, step.reward, 0)
        running &= ~(step.terminated | step.truncated)
        if not running.any():
            break
    else:
        warnings.warn(f"{running.sum()} episodes had not ended after {max_steps:,} steps, and were cut.", stacklevel=3)
    return returns.tolist()
