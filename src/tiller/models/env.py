"""A model as a Gymnasium environment."""

import math
from collections.abc import Mapping
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import torch

from tiller.core import Box, Discrete, Spec, TillerError, to_numpy
from tiller.core.batch_requests import ScenarioSampling
from tiller.core.messages import counted
from tiller.core.trees import Array, map_tree
from tiller.data import Dataset
from tiller.data.plant.agent_view import agent_view
from tiller.data.time_limits import at_fixed_length
from tiller.models.scenarios import ScenarioSampler
from tiller.simulation.simulators import PlantSimulator, Simulator, StateSimulator
from tiller.tasks.features import agent_specs
from tiller.tasks.observations import element_indices

_Outcome = tuple[Any, float, bool, bool, dict[str, Any]]
_LONGEST_EPISODE, _FAR = 10_000, 1e6


class _ModelEnv(gym.Env[Any, Any]):
    """Each episode starts at a logged step, and follows one member. The others are shown the same states."""

    def __init__(self, simulator: Simulator, logs: Dataset, length: int) -> None:
        self.logs, self._members, self._length, self._time = logs, simulator.members, length, length
        self._dynamics = simulator.dynamics

    def _begin(self, seed: int | None, starts: torch.Tensor) -> torch.Tensor:
        super().reset(seed=seed)
        self._time, self._member = 0, int(self.np_random.integers(self._members))
        return starts[int(self.np_random.integers(len(starts)))].repeat(self._members)

    def _count_step(self, action: Any) -> int:
        if self._time >= self._length:
            raise TillerError("The model's episode has not begun, or is over. Call reset.")
        if np.size(action) != (count := math.prod(self.action_space.shape or ())):
            raise TillerError(f"The action must hold {counted(count, 'number')}, got {action}.")
        if not np.isfinite(action).all():
            raise TillerError(f"The action must hold finite numbers, got {action}.")
        self._time += 1
        return self._time - 1

    def _own(self, batch: torch.Tensor) -> torch.Tensor:
        """The followed member's part, for every member."""
        return batch[self._member].clamp(-1e30, 1e30).expand_as(batch)

    def _doubts(self, memory: torch.Tensor, changes: torch.Tensor) -> dict[str, Any]:
        spread = (changes.std(0, correction=0) / self._dynamics.usual_spread).square().mean().nan_to_num().sqrt()
        return {"outside": bool(self._dynamics.outside(memory[0]).any()), "disagreement": float(spread)}


class PlantEnv(_ModelEnv):
    """Gives a dict of a task's readings and positions in force, and takes positions, all in the plant's units.

    Setpoints, disturbances and the model's residuals are replayed from the log. The reward is the task's own.
    """

    def __init__(self, simulator: PlantSimulator, logs: Dataset) -> None:
        task = simulator.task
        assert task.episode is not None
        length = min(task.episode, _LONGEST_EPISODE)
        self._sampler = ScenarioSampler(simulator, logs, ScenarioSampling(batch_size=1, length=length))
        # An episode lasts no longer than the log's own stretches, since those are all that it has to replay.
        ahead = self._sampler.steps.left[self._sampler.starts]
        length = max(min(length, int(np.quantile(ahead.numpy(), 0.9))), 1)
        super().__init__(simulator, logs, length)
        self.simulator, self._names = simulator, [*task.readings, *task.actions]
        self._starts = self._sampler.starts[ahead >= min(length, int(ahead.max()))]
        places = element_indices(task, list(task.actions)) or []
        self.places = places if sorted(places) == list(range(len(task.actions))) else list(range(len(task.actions)))
        """Where each of the task's actions is in the environment's, which is laid out as the log's was."""
        low, high = (bound.numpy()[np.argsort(self.places)] for bound in (simulator.low, simulator.high))
        self.action_space = gym.spaces.Box(low, high, dtype=np.float64)
        self.observation_space = gym.spaces.Dict(
            {name: gym.spaces.Box(-1e30, 1e30, (), np.float64) for name in self._names}
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._scenario = self._sampler.at(self._begin(seed, self._starts))
        self._memory, self.recent = self._scenario.memory, self._scenario.past
        return self._readings(), {}

    @torch.no_grad()
    def step(self, action: Any) -> _Outcome:
        time, simulator, scenario, row = self._count_step(action), self.simulator, self._scenario, self.recent[:, -1]
        wanted = torch.from_numpy(np.asarray(action, np.float64).ravel()[self.places])
        position = wanted.clamp(simulator.low, simulator.high).expand(self._members, -1)
        residuals = scenario.residuals[:, time]
        self._memory, measurements = simulator.advance(self._memory, row, position, residuals)
        reached = torch.cat([self._own(measurements), scenario.future[:, time], position], -1)
        rows = torch.cat([self.recent, reached[:, None]], 1)
        reward, excess = simulator.judge(rows, scenario.signals[:, time : time + 1], self._memory[:, None])
        self.recent, count = rows[:, 1:], measurements.shape[1]
        ending = self._dynamics.ending is not None and float(
            self._dynamics.ending_logit(self._memory[:1])[self._member].sigmoid()
        )
        info = self._doubts(self._memory, (measurements - row[:, :count]) / simulator.codec.spread[:count] - residuals)
        info["limit_penalty"] = float(excess[self._member, 0].relu() @ simulator.limit_weights)
        terminated = bool(ending and self.np_random.random() < ending)
        return (
            self._readings(),
            float(reward[self._member]),
            terminated,
            time + 1 == self._length and not terminated,
            info,
        )

    def _readings(self) -> dict[str, Array]:
        return {name: np.array(value) for name, value in zip(self._names, self.recent[0, -1].tolist(), strict=True)}


class _AgentView(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, plant: PlantEnv, scaled: bool) -> None:
        super().__init__(plant)
        self._plant, specs = plant, agent_specs(plant.simulator.task)
        assert isinstance(specs.action, Box) and isinstance(specs.observation, Box)
        self._low, self._high, self._scaled = specs.action.low, specs.action.high, scaled
        self.observation_space = gym.spaces.Box(-1e31, 1e31, specs.observation.shape, np.float64)
        self.action_space = gym.spaces.Box(self._low, self._high, dtype=np.float64)
        if scaled:
            moments = agent_view(plant.logs).statistics.observations[""]
            self._centre, self._spread = moments.mean, np.where(moments.max > moments.min, moments.std, 1)
            self.observation_space = gym.spaces.Box(-_FAR, _FAR, specs.observation.shape, np.float32)
            self.action_space = gym.spaces.Box(-1, 1, specs.action.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        _, info = self.env.reset(seed=seed, options=options)
        return self._features(), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        plant, chosen = self._plant, np.asarray(action, np.float64).ravel()
        if self._scaled:
            chosen = self._low + (chosen + 1) / 2 * (self._high - self._low)
        position = plant.simulator.position(
            plant.recent[:1], torch.from_numpy(chosen.clip(self._low, self._high))[None]
        )
        _, reward, terminated, truncated, info = self.env.step(position[0].numpy()[np.argsort(plant.places)])
        return self._features(), float(reward) - info["limit_penalty"], terminated, truncated, info

    def _features(self) -> Array:
        features = self._plant.simulator.features(self._plant.recent[:1])[0].numpy()
        return (
            ((features - self._centre) / self._spread).clip(-_FAR, _FAR).astype(np.float32)
            if self._scaled
            else features
        )


def for_agents(plant: PlantEnv, *, scaled: bool) -> gym.Env[Any, Any]:
    """As an agent sees a task: features of the history, moves, and rewards less the limits' penalty."""
    return _AgentView(plant, scaled)


class StateEnv(_ModelEnv):
    """Has the spaces of logs without a task. It starts where they do, and draws its noise and its terminations."""

    def __init__(self, simulator: StateSimulator, logs: Dataset) -> None:
        super().__init__(simulator, logs, int(logs.lengths.max()))
        self._simulator, self._sampler = (
            simulator,
            ScenarioSampler(simulator, logs, ScenarioSampling(batch_size=1, length=1)),
        )
        self._starts = self._sampler.steps.is_start.nonzero()[:, 0]
        self._ends_on_time = bool(at_fixed_length(logs.lengths, logs.terminated).any())
        self.observation_space = _space(logs.specs.observation, bounded=False)
        self.action_space = _space(logs.specs.action, bounded=True)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        scenario = self._sampler.at(self._begin(seed, self._starts))
        self._memory, self._state = scenario.memory, scenario.past[:, -1]
        return self._shown({})

    @torch.no_grad()
    def step(self, action: Any) -> _Outcome:
        time, simulator, shape = self._count_step(action), self._simulator, self.action_space.shape or ()
        if isinstance(self.action_space, gym.spaces.Box):
            action = np.clip(np.reshape(action, shape), self.action_space.low, self.action_space.high)
        actions = simulator.codec.action_features(torch.as_tensor(np.array(action)).expand(self._members, *shape))
        with torch.random.fork_rng(devices=[]):  # So that the environment's own seed decides the noise.
            torch.default_generator.manual_seed(int(self.np_random.integers(2**63)))
            self._memory, state = simulator.advance(self._memory, self._state, actions)
            reward, ended = simulator.outcome(self._memory)
        self._state = self._own(state).clamp(-_FAR, _FAR)
        observation, info = self._shown(self._doubts(self._memory, self._dynamics(self._memory[:1]).change[:, 0]))
        terminated = bool(ended[self._member]) or (self._ends_on_time and time + 1 == self._length)
        return observation, float(reward[self._member]), terminated, time + 1 == self._length and not terminated, info

    def _shown(self, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        step = to_numpy(self._simulator.codec.step(self._state[:1], torch.zeros(1)))
        mask = {} if step.action_mask is None else {"action_mask": step.action_mask[0].astype(np.int8)}
        observation = map_tree(
            lambda spec, batch: np.array(batch[0]) if isinstance(spec, Box) else batch[0].copy(),
            self.logs.specs.observation,
            step.observation,
        )
        return observation, info | mask


def _space(spec: Spec, *, bounded: bool) -> gym.Space[Any]:
    """A model's readings may pass the logged range, so they are bounded by their type alone."""
    if isinstance(spec, Mapping):
        return gym.spaces.Dict({key: _space(part, bounded=bounded) for key, part in spec.items()})
    if isinstance(spec, Discrete):
        return gym.spaces.Discrete(spec.n, start=spec.start)
    if not isinstance(spec, Box):
        return gym.spaces.MultiDiscrete(list(spec.sizes), start=list(spec.starts))
    kind: Any = np.dtype(spec.dtype).type
    if bounded:
        return gym.spaces.Box(spec.low.astype(kind), spec.high.astype(kind), dtype=kind)
    limits: Any = np.finfo(kind) if np.issubdtype(kind, np.floating) else None if kind is np.bool_ else np.iinfo(kind)
    low, high = (limits.min, limits.max) if limits else (0, 1)
    return gym.spaces.Box(low, high, spec.shape, kind)
