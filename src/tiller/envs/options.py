"""Changes to an environment that a run records, so that evaluation repeats them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import optree
import torch

from tiller.core import Count, TillerError, settings
from tiller.envs.making import DEEPMIND_CONTROL, EnvSource, env_name, make_env
from tiller.envs.team import TeamEnv


@settings
class EnvOptions:
    """How the environment is presented to the agent. Budgets and limits count the agent's steps."""

    frame_skip: Count = 1
    """Repeat each action this many times, and sum the rewards. A discrete action stops once it is illegal."""
    frame_stack: Count = 1
    """Show this many of the latest observations: images along their channels, and others along a new first axis."""
    pixels: Count | None = None
    """Observe the rendered picture, scaled to this many pixels a side, in place of the state."""
    max_episode_steps: Count | None = None
    """Truncate episodes after this many steps, for environments that never end."""


def with_options(env: EnvSource, options: EnvOptions | None) -> EnvSource:
    """A source of `env` with `options` applied."""
    return env if options in (None, EnvOptions()) else _Optioned(env, options)


def drawing(env: EnvSource) -> Callable[[], gym.Env[Any, Any]]:
    """A source of `env` that renders RGB frames. A function must see to that itself."""
    return replace(env, draws=True) if isinstance(env, _Optioned) else _Optioned(env, EnvOptions(), draws=True)


@dataclass(frozen=True)
class _Optioned:
    source: EnvSource
    options: EnvOptions
    draws: bool = False

    @property
    def name(self) -> str:
        return env_name(self.source)

    def __call__(self) -> gym.Env[Any, Any]:
        options, arguments = self.options, dict[str, Any]()
        if options.pixels or self.draws:
            arguments["render_mode"] = "rgb_array"
            if self.name.startswith(DEEPMIND_CONTROL):  # Its default camera does not follow the body.
                side = min(options.pixels or 480, 480)  # The height of MuJoCo's off-screen buffer.
                arguments["render_kwargs"] = {"camera_id": 0, "height": side, "width": side}
        env = make_env(self.source, **arguments)
        if isinstance(env.unwrapped, TeamEnv) and options != EnvOptions(max_episode_steps=options.max_episode_steps):
            env.close()
            raise TillerError(
                "Of the environment options, a team takes only max_episode_steps. For the others, wrap the PettingZoo"
                " environment in a function of your own, and pass --env module:function."
            )
        if options.frame_skip > 1:
            env = _FrameSkip(env, options.frame_skip)
        if options.pixels:
            env = _Pixels(env, options.pixels)
        if options.frame_stack > 1:
            # Copied, since an environment may write every observation into one buffer.
            env = gym.wrappers.TransformObservation(env, copy.deepcopy, env.observation_space)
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
            if terminated or truncated or not self._is_legal(action, _with_mask(info, observation)):
                break
        return observation, total, terminated, truncated, info

    def _is_legal(self, action: Any, info: Mapping[str, Any]) -> bool:
        if "action_mask" not in info or not isinstance(self.action_space, gym.spaces.Discrete):
            return True
        return bool(info["action_mask"][action - self.action_space.start])


def _with_mask(info: dict[str, Any], observation: Any) -> dict[str, Any]:
    """`info`, with the observation's mask of legal actions if it has one."""
    in_observation = isinstance(observation, Mapping) and "action_mask" in observation
    return info | {"action_mask": observation["action_mask"]} if in_observation else info


class _Pixels(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any], size: int) -> None:
        super().__init__(env)
        if env.render_mode != "rgb_array" or "rgb_array" not in env.metadata.get("render_modes", ()):
            raise TillerError(
                "Pixel observations need an environment that has, and is made with, render_mode='rgb_array'."
            )
        self._size = size
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        state, info = self.env.reset(**arguments)
        return self._picture(), _with_mask(info, state)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        return self._picture(), reward, terminated, truncated, _with_mask(info, state)

    def _picture(self) -> Any:
        try:
            frame = torch.from_numpy(np.array(self.env.render())).permute(2, 0, 1)
        except gym.error.DependencyNotInstalled as error:
            raise TillerError(f"The environment cannot draw itself: {error}") from None
        small = torch.nn.functional.interpolate(frame[None], self._size, mode="bilinear", antialias=True)
        return small[0].permute(1, 2, 0).numpy()


def _images_along_channels(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    def merge(stack: Any) -> Any:
        if stack.dtype != np.uint8 or stack.ndim not in (3, 4):
            return stack
        return np.concatenate(stack if stack.ndim == 4 else stack[..., None], -1)  # Grey frames have no channel axis.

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
