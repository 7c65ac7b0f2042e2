"""A PettingZoo parallel environment as one Gymnasium environment, in the form that `tiller.core.teams` describes."""

import importlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tiller.core import Status, TillerError, warn_once
from tiller.core.messages import listed

TAKES_TURNS = (
    "The players of this PettingZoo game take turns, and a team's members must act together. To train one player, wrap"
    " the game and its opponents as a Gymnasium environment, and train dqn or ppo on that. Copy examples/turns.py in"
    " Tiller's folder, which does so."
)


def is_pettingzoo(env: Any) -> bool:
    """Told by its methods, so that an environment of your own needs no PettingZoo installed."""
    return not isinstance(env, gym.Env) and callable(getattr(env, "observation_space", None))


class TeamEnv(gym.Env[dict[str, Any], Mapping[str, Any]]):
    """Its reward is the mean over the members, and its episode lasts until none of them acts."""

    def __init__(self, env: Any) -> None:
        if hasattr(env, "agent_iter"):
            if not getattr(env, "metadata", {}).get("is_parallelizable"):
                raise TillerError(TAKES_TURNS)
            env = importlib.import_module("pettingzoo.utils").aec_to_parallel(env)
        possible = getattr(env, "possible_agents", ())
        self._agents = {str(agent): agent for agent in sorted(possible, key=str)}
        if not possible or len(self._agents) != len(possible):
            raise TillerError("A PettingZoo environment must list its members in possible_agents, each name once.")
        self.env, self.members = env, list(self._agents)
        self.metadata, self.render_mode = dict(getattr(env, "metadata", {})), getattr(env, "render_mode", None)
        seen = {name: env.observation_space(agent) for name, agent in self._agents.items()}
        actions = {name: env.action_space(agent) for name, agent in self._agents.items()}
        self._blank = {name: _blank(space) for name, space in seen.items()}
        self._all_legal = {
            name: np.ones(spaces.flatdim(space), bool)
            for name, space in actions.items()
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        }
        parts: dict[str, gym.Space[Any]] = {
            "members": spaces.Dict(seen),
            "status": spaces.Box(0, int(max(Status)), (len(possible),), np.int8),
            "rewards": spaces.Box(-np.inf, np.inf, (len(possible),)),
        }
        if self._all_legal:
            parts["action_masks"] = spaces.Dict(
                {name: spaces.MultiBinary(len(m)) for name, m in self._all_legal.items()}
            )
        self._has_state = getattr(env, "state_space", None) is not None
        if self._has_state and not isinstance(env.state_space, gym.Space):
            raise TillerError(f"The environment's state_space must be a Gymnasium space, not {env.state_space!r}.")
        if self._has_state:
            parts["state"] = env.state_space
        self.observation_space, self.action_space = spaces.Dict(parts), spaces.Dict(actions)
        self._acting: dict[str, Any] = {}

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        observations, infos = self.env.reset(seed=seed, options=options or None)
        status = [Status.ACTING if agent in self.env.agents else Status.ABSENT for agent in self._agents.values()]
        shown = self._show(status, observations, [0.0] * len(status), infos)
        _require_shapes(shown, self.observation_space, "")
        return shown, {}

    def step(self, action: Mapping[str, Any]) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        observations, rewards, terminations, truncations, infos = self.env.step(
            {agent: action[name] for name, agent in self._acting.items()}
        )
        if strangers := rewards.keys() - self._agents.values():
            raise TillerError(f"The environment gave rewards to {listed(strangers)}, which possible_agents lacks.")
        status, live = [], set(self.env.agents)
        for name, agent in self._agents.items():
            if agent in live and not (terminations.get(agent) or truncations.get(agent)):
                status.append(Status.ACTING)
            elif name in self._acting:
                status.append(Status.TERMINATED if terminations.get(agent) else Status.TRUNCATED)
            else:
                status.append(Status.ABSENT)
                if rewards.get(agent):
                    warn_once(f"'{name}' was rewarded after it left. That counts in scores, but is not learned from.")
        earned = [float(rewards.get(agent, 0)) for agent in self._agents.values()]
        ended, cut = Status.ACTING not in status, Status.TRUNCATED in status
        shown = self._show(status, observations, earned, infos)
        return shown, sum(earned) / len(earned), ended and not cut, ended and cut, {}

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _show(
        self, status: list[Status], observations: Mapping[Any, Any], rewards: list[float], infos: Mapping[Any, Any]
    ) -> dict[str, Any]:
        seen, masks, self._acting = dict(self._blank), dict(self._all_legal), {}
        for (name, agent), part in zip(self._agents.items(), status, strict=True):
            if part == Status.ACTING:
                self._acting[name] = agent
            if part != Status.ABSENT and agent in observations:
                seen[name] = observations[agent]
                if name in masks:
                    masks[name] = self._mask(name, seen[name], infos.get(agent, {}))
            elif part in (Status.ACTING, Status.TRUNCATED):
                raise TillerError(f"The environment gave no observation for '{name}', which has not terminated.")
        shown = {"members": seen, "status": np.array(status, np.int8), "rewards": np.array(rewards, np.float32)}
        if masks:
            shown["action_masks"] = masks
        if self._has_state:
            shown["state"] = self._state()
        return shown

    def _mask(self, name: str, observation: Any, info: Mapping[str, Any]) -> Any:
        holder = observation if isinstance(observation, dict) and "action_mask" in observation else info
        if (given := holder.get("action_mask")) is None:
            return self._all_legal[name]
        mask, choices = np.asarray(np.hstack(given) if isinstance(given, tuple) else given, bool), self._all_legal[name]
        if mask.shape != choices.shape:
            raise TillerError(f"The action_mask of '{name}' has shape {mask.shape}, but it has {len(choices)} choices.")
        return mask

    def _state(self) -> Any:
        try:
            return self.env.state()
        except NotImplementedError:
            raise TillerError("The environment has a state_space but no state(). Give it both, or neither.") from None


def _require_shapes(value: Any, space: gym.Space[Any], path: str) -> None:
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            _require_shapes(value[key], part, f"{path}.{key}".lstrip("."))
    elif isinstance(space, spaces.Box) and np.shape(value) != space.shape:
        raise TillerError(f"The environment's {path} has shape {np.shape(value)}, but its space says {space.shape}.")


def _blank(space: gym.Space[Any]) -> Any:
    """The value in `space` that is nearest to zero, or the first of a choice."""
    if isinstance(space, spaces.Dict):
        return {key: _blank(part) for key, part in space.items()}
    if isinstance(space, spaces.Box):
        return np.clip(np.zeros(space.shape, space.dtype), space.low, space.high)
    return getattr(space, "start", np.zeros(space.shape or (), space.dtype))
