"""Wrappers that give an environment the spaces and masks that agents work with."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tiller.core.messages import listed, warn_once


def with_usual_spaces(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """An environment that needs none of the wrappers is returned as it is."""
    if env.has_wrapper_attr("action_masks"):
        env = _MasksInInfo(env)
    left_out = list[str]()
    if _needs_dicts(env.observation_space):
        space = _as_dicts(env.observation_space, "observation", left_out)
        env = gym.wrappers.TransformObservation(env, lambda observation: _values_of(space, observation), space)
    if left_out:
        warn_once(f"Agents take no text, so these are left out: {listed(left_out)}.")
    if isinstance(binary := env.action_space, spaces.MultiBinary) and len(binary.shape) == 1:
        choices = spaces.MultiDiscrete(np.full(binary.shape, 2))
        env = gym.wrappers.TransformAction(env, lambda action: np.asarray(action, binary.dtype), choices)
    return env


class _MasksInInfo(gym.Wrapper[Any, Any, Any, Any]):
    """Passes on what an `action_masks()` method gives, which is how environments for Stable-Baselines3 declare it."""

    def reset(self, **arguments: Any) -> Any:
        observation, info = self.env.reset(**arguments)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Any:
        *outcome, info = self.env.step(action)
        return *outcome, self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if "action_mask" in info or not callable(method := self.env.get_wrapper_attr("action_masks")):
            return info
        return info | {"action_mask": np.hstack(method()).astype(bool)}


def _parts(space: gym.Space[Any]) -> dict[str, gym.Space[Any]]:
    if isinstance(space, spaces.Tuple):
        return {str(at): part for at, part in enumerate(space.spaces)}
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {}


def _is_text(space: gym.Space[Any]) -> bool:
    return space.dtype is not None and space.dtype.kind == "U"


def _needs_dicts(space: gym.Space[Any]) -> bool:
    return isinstance(space, spaces.Tuple) or any(
        _is_text(part) or _needs_dicts(part) for part in _parts(space).values()
    )


def _as_dicts(space: gym.Space[Any], path: str, left_out: list[str]) -> gym.Space[Any]:
    """A tuple becomes a dict with the keys "0", "1" and so on, as in logs. Text is left out, unless it is all."""
    parts = _parts(space)
    if not (kept := [key for key, part in parts.items() if not _is_text(part)]):
        return space
    left_out += [f"{path}.{key}" for key in parts if key not in kept]
    return spaces.Dict({key: _as_dicts(parts[key], f"{path}.{key}", left_out) for key in kept})


def _values_of(space: gym.Space[Any], given: Any) -> Any:
    if not isinstance(space, spaces.Dict):
        return given
    return {key: _values_of(space[key], given[key if isinstance(given, Mapping) else int(key)]) for key in space}
