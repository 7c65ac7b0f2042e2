"""Changes to an environment that a run records, so that evaluation repeats them."""

from dataclasses import dataclass
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import optree
import torch

from tiller.core import Count, TillerError, settings
from tiller.envs.making import EnvSource, env_name, make_env


@settings
class EnvOptions:
    """How the environment is presented to the agent. Budgets and limits count the agent's steps."""

    frame_skip: Count = 1
    """Repeat each action this many times, and sum the rewards."""
    frame_stack: Count = 1
    """Show this many of the latest observations: images along their channels, and others along a new first axis."""
    pixels: Count | None = None
    """Observe the rendered picture, scaled to this many pixels a side, in place of the state."""
    max_episode_steps: Count | None = None
    """Truncate episodes after this many steps, for environments that never end."""


def with_options(env: EnvSource, options: EnvOptions | None) -> EnvSource:
    """A source of `env` with `options` applied."""
    return env if options in (None, EnvOptions()) else _Optioned(env, options)


@dataclass(frozen=True)
class _Optioned:
    source: EnvSource
    options: EnvOptions

    @property
    def name(self) -> str:
        return env_name(self.source)

    def __call__(self) -> gym.Env[Any, Any]:
        options = self.options
        env = make_env(self.source, **({"render_mode": "rgb_array"} if options.pixels else {}))
        if options.frame_skip > 1:
            env = _FrameSkip(env, options.frame_skip)
        if options.pixels:
            env = _Pixels(env, options.pixels)
        if options.frame_stack > 1:
            env = _images_along_channels(gym.wrappers.FrameStackObservation(env, options.frame_stack))
        if options.max_episode_steps:
            env = gym.wrappers.TimeLimit(env, options.max_episode_steps)
        return env


class _FrameSkip(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], repeats: int) -> None:
        super().__init__(env)
        self._repeats = repeats

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self._repeats):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class _Pixels(gym.ObservationWrapper[Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], size: int) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array":
            raise TillerError("Pixel observations need an environment made with render_mode='rgb_array'.")
        self._size = size
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)

    def observation(self, observation: Any) -> Any:
        try:
            frame = torch.from_numpy(np.array(self.env.render())).permute(2, 0, 1)
        except gym.error.DependencyNotInstalled as error:
            raise TillerError(f"The environment cannot draw itself: {error}") from None
        small = torch.nn.functional.interpolate(frame[None], self._size, mode="bilinear", antialias=True)
        return small[0].permute(1, 2, 0).numpy()


def _images_along_channels(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    def merge(stack: Any) -> Any:
        return np.concatenate(stack, -1) if stack.dtype == np.uint8 and stack.ndim == 4 else stack

    def merge_space(space: Any) -> Any:
        if isinstance(space, gym.spaces.Dict):
            return gym.spaces.Dict({key: merge_space(space[key]) for key in space})
        return (
            gym.spaces.Box(merge(space.low), merge(space.high), dtype=space.dtype)
            if isinstance(space, gym.spaces.Box)
            else space
        )

    return gym.wrappers.TransformObservation(
        env, lambda stacks: optree.tree_map(merge, stacks), merge_space(env.observation_space)
    )
