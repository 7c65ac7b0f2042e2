"""Samplers over a dataset. Each works out what it needs for every step once, so a batch is a few gathers."""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np
import optree
import torch
from torch import Tensor

from tiller import ops
from tiller.core.batches import Batch, Sampling, Transitions, TransitionSampling, Windows, WindowSampling
from tiller.core.errors import TillerError
from tiller.core.trees import Tree, to_torch
from tiller.data.dataset import Dataset


class Sampler(Protocol):
    """A source of batches."""

    def sample(self) -> Batch: ...


def make_sampler(data: Dataset, request: Sampling, generator: torch.Generator | None = None) -> Sampler:
    """The sampler that serves an agent's `sampling` request from `data`."""
    if isinstance(request, TransitionSampling):
        return TransitionSampler(data, request, generator)
    return WindowSampler(data, request, generator)


def gather(columns: Tree, rows: Tensor) -> Tree:
    """The `rows` (any shape) of each column of a tree."""
    if columns is None:
        return None
    if not isinstance(columns, Tensor):
        return optree.tree_map(lambda column: gather(column, rows), columns)
    if rows.dim() == 1:
        return columns.index_select(0, rows)
    return columns.index_select(0, rows.view(-1)).view(*rows.shape, *columns.shape[1:])


class _Steps:
    """A dataset's columns as tensors, with each step's place in its episode."""

    def __init__(self, data: Dataset, reward_scaler: Callable[[Tensor], Tensor] | None) -> None:
        self.observations, self.actions, self.masks = to_torch((data.observations, data.actions, data.action_masks))
        self.rewards = to_torch(data.rewards).double()
        if reward_scaler:
            self.rewards = reward_scaler(self.rewards)
        ends, steps = data.starts + data.lengths - 1, torch.arange(data.steps)
        self.last = torch.zeros(data.steps, dtype=torch.bool).index_fill_(0, to_torch(ends), True)
        self.terminated = torch.zeros_like(self.last).index_fill_(0, to_torch(ends[data.terminated]), True)
        self.timestep = steps - to_torch(np.repeat(data.starts, data.lengths))
        finals_before = np.cumsum(data.has_final_observation) - data.has_final_observation
        self.observation_row = steps + to_torch(np.repeat(finals_before, data.lengths))
        self.has_successor = ~self.last | to_torch(np.repeat(data.has_final_observation, data.lengths))


class TransitionSampler:
    """Draws `Transitions`, with replacement."""

    def __init__(self, data: Dataset, request: TransitionSampling, generator: torch.Generator | None = None) -> None:
        self._steps = steps = _Steps(data, request.reward_scaler)
        self._size, self._generator = request.batch_size, generator
        usable = steps.has_successor | steps.terminated
        self._usable = index = usable.nonzero().squeeze(1)
        if not len(index):
            raise TillerError(f"No step of {data.source} has a known outcome: every episode is one truncated step.")
        # An episode stops, for value learning, at its last step with a known outcome.
        stops = steps.last | ~usable.roll(-1)
        rewards, spans, discounts = ops.n_step_rewards(
            steps.rewards[index], steps.terminated[index], stops[index], n=request.n_step, gamma=request.gamma
        )
        row, reached = steps.observation_row[index], index + spans - 1
        next_row = steps.observation_row[reached] + steps.has_successor[reached]
        # Packed, so that a transition costs one cache miss here rather than one a field.
        self._integers = torch.stack([index, row, next_row, spans, steps.terminated[reached]], 1)
        self._floats = torch.stack([rewards, discounts], 1).float()

    def __len__(self) -> int:
        return len(self._usable)

    def sample(self) -> Transitions:
        return self[torch.randint(len(self), (self._size,), generator=self._generator)]

    def __getitem__(self, chosen: Tensor) -> Transitions:
        """The transitions with these numbers, counted in the order of the log."""
        steps = self._steps
        index, row, next_row, spans, terminated = self._integers.index_select(0, chosen).T.contiguous()
        reward, discount = self._floats.index_select(0, chosen).T.contiguous()
        return Transitions(
            observation=gather(steps.observations, row),
            action=gather(steps.actions, index),
            reward=reward,
            next_observation=gather(steps.observations, next_row),
            discount=discount,
            terminated=terminated.bool(),
            steps=spans,
            action_mask=gather(steps.masks, row),
            next_action_mask=gather(steps.masks, next_row),
        )


class WindowSampler:
    """Draws `Windows`, with replacement."""

    def __init__(self, data: Dataset, request: WindowSampling, generator: torch.Generator | None = None) -> None:
        self._steps = steps = _Steps(data, request.reward_scaler)
        self._size, self._generator, self._offsets = request.batch_size, generator, torch.arange(request.length)
        self._rewards = steps.rewards.float()
        self._returns = ops.returns_to_go(steps.rewards, steps.last).float()
        kept = np.zeros(data.episodes, dtype=bool)
        kept[np.argsort(-data.returns, kind="stable")[: math.ceil(round(request.best_fraction * data.episodes, 9))]] = (
            True
        )
        ends = to_torch(np.flatnonzero(np.repeat(kept, data.lengths)))
        back = steps.timestep[ends].clamp(max=request.length - 1)
        first = ends - back
        self._windows = torch.stack([first, steps.observation_row[first], steps.timestep[first], back], 1)

    def __len__(self) -> int:
        return len(self._windows)

    def sample(self) -> Windows:
        return self[torch.randint(len(self), (self._size,), generator=self._generator)]

    def __getitem__(self, chosen: Tensor) -> Windows:
        """The windows that end at the steps with these numbers, counted in the order of the log."""
        steps = self._steps
        first, first_row, first_timestep, back = self._windows.index_select(0, chosen).T.unsqueeze(-1)
        offsets = self._offsets.minimum(back)
        index, row = first + offsets, first_row + offsets
        return Windows(
            observation=gather(steps.observations, row),
            action=gather(steps.actions, index),
            reward=self._rewards.take(index),
            return_to_go=self._returns.take(index),
            timestep=first_timestep + offsets,
            terminated=steps.terminated.take(index),
            mask=self._offsets <= back,
            action_mask=gather(steps.masks, row),
        )
