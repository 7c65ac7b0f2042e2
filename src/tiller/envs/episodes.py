"""Whole episodes, played side by side."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, cast

import gymnasium as gym
import numpy as np
import torch

from tiller.core import Policy, Step, TillerError, execution_mode, preserve_rng, seed_everything, to_numpy, to_torch
from tiller.envs.making import EnvSource, make_env, require_fit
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
    with preserve_rng(), execution_mode("eval"), acting(policy) as device:
        seed_everything(seed)
        require_fit(policy.specs, env)
        while (count := min(episodes - len(returns), _SIDE_BY_SIDE)) > 0:
            with contextlib.closing(gym.vector.SyncVectorEnv([lambda: make_env(env)] * count)) as envs:
                returns += _play_together(policy, envs, seed + len(returns), max_steps, device)
    return returns


def _play_together(
    policy: Policy, envs: gym.vector.VectorEnv[Any, Any, Any], seed: int, max_steps: int, device: torch.device | None
) -> list[float]:
    observation, _ = envs.reset(seed=seed)
    reward, returns, running = np.zeros(envs.num_envs), np.zeros(envs.num_envs), np.ones(envs.num_envs, dtype=bool)
    state = policy.initial_state(envs.num_envs)
    for _ in range(max_steps):
        step = Step(observation=to_torch(observation, device), reward=to_torch(reward, device).float())
        decision = policy.act(step, state)
        state = decision.state
        observation, reward, terminated, truncated, _ = envs.step(to_numpy(decision.action))
        returns += np.where(running, reward, 0)
        running &= ~(terminated | truncated)
        if not running.any():
            break
    else:
        warnings.warn(f"{running.sum()} episodes had not ended after {max_steps:,} steps, and were cut.", stacklevel=3)
    return returns.tolist()
