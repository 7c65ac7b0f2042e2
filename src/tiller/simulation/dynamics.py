"""An ensemble that predicts what follows a history of states and inputs (after Chua et al., 2018)."""

import dataclasses
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu

from tiller import nn

_ENDING_HIDDEN, _MARGIN = (64, 64), 0.05


@dataclasses.dataclass(frozen=True, kw_only=True)
class Structure:
    """All that decides the shapes of a model's tensors."""

    columns: int
    """Of a row. The readings come first, then the symbols' one-hots, and the action's features come last."""
    readings: int
    symbols: tuple[int, ...]
    """How many values each symbol has."""
    context: int
    """How many numbers only the reward depends on."""
    history: int
    filters: tuple[float, ...]
    """The time constants, in steps, of moving averages that carry on where the history ends."""
    hidden: tuple[int, ...]
    members: int
    has_reward: bool
    has_ending: bool

    @property
    def depth(self) -> int:
        """How many numbers are remembered of each column."""
        return self.history + len(self.filters)

    @property
    def features(self) -> int:
        return self.columns * self.depth


class Prediction(NamedTuple):
    change: Tensor
    """The mean change of each standardised reading."""
    free_std: Tensor
    symbols: list[Tensor]
    """The logits of each symbol's next value."""

    @property
    def log_std(self) -> Tensor:
        """Of each change, in units of the model's `scale`."""
        return 4.5 * (self.free_std / 4.5 + 1).tanh() - 3.5


class Dynamics(torch.nn.Module):
    """Each member is a linear map plus a small network, from a memory (..., columns, depth) to the next change.

    A column's memory is its newest value, then its older values and their moving averages as differences from that.
    The networks see a memory that is held to the logged range, so past it they add a constant and the linear map goes
    on alone. Predictions are never clamped. Inputs have a leading axis of members, or are shared by them.
    """

    def __init__(self, structure: Structure) -> None:
        super().__init__()
        self.structure, members, features = structure, structure.members, structure.features
        self._widths = [structure.readings, structure.readings, *structure.symbols]
        self.linear = torch.nn.Buffer(torch.zeros(members, features, structure.readings))
        self.offset = torch.nn.Buffer(torch.zeros(members, 1, structure.readings))
        self.net = nn.MLP(features, sum(self._widths), structure.hidden, members=members, activation=silu)
        with torch.no_grad():  # A fit starts from the linear map.
            for parameter in self.net.layers[-1].parameters():
                parameter[:, : structure.readings] = 0
        self.reward = self.ending = None
        if structure.has_reward:
            self.reward = nn.MLP(
                features + structure.context, 1, structure.hidden[:2], members=members, activation=silu
            )
        if structure.has_ending:  # A network of its own, since in a shared one the rare terminations are drowned out.
            self.ending = nn.MLP(features, 1, _ENDING_HIDDEN, members=members)
        self.scale = torch.nn.Buffer(torch.ones(structure.readings))
        """The size of what the linear map leaves unexplained."""
        self.usual_spread = torch.nn.Buffer(torch.ones(structure.readings))
        """How far the members' changes differ on logged steps, at most."""
        self.low, self.high = (torch.nn.Buffer(torch.zeros(structure.columns, structure.depth)) for _ in range(2))
        self.reward_centre, self.reward_spread = (torch.nn.Buffer(torch.tensor(value)) for value in (0.0, 1.0))
        self.transition = torch.nn.Buffer(_transition(structure), persistent=False)

    def remember(self, memory: Tensor, row: Tensor) -> Tensor:
        """The memory once `row` (..., columns) has joined it."""
        newest = row.unsqueeze(-1)
        return newest if self.structure.depth == 1 else torch.cat([newest, memory], -1) @ self.transition

    def forward(self, memory: Tensor) -> Prediction:
        features, outputs = memory.flatten(-2), self.net(self._held(memory), per_member=memory.dim() == 4)
        features = features if memory.dim() == 4 else features.expand(self.structure.members, -1, -1)
        mean, free, *symbols = outputs.split(self._widths, -1)
        change = self.offset.baddbmm(features, self.linear).addcmul(mean, self.scale)
        return Prediction(change, free, symbols)

    def open_loop(self, memory: Tensor, rows: Tensor, first: Prediction | None = None) -> Tensor:
        """The readings (members, B, L + 1, readings) that follow `memory` and then each of `rows` (..., B, L, columns).

        Only the inputs of `rows` are used. Their readings give way to those that were predicted. `first` is the
        prediction from `memory`, if that is at hand.
        """
        count, members = self.structure.readings, self.structure.members
        memory, rows = (each.expand(members, *each.shape[-3:]) for each in (memory, rows))
        readings = [memory[..., :count, 0] + (first or self(memory)).change]
        for inputs in rows[..., count:].unbind(-2):
            memory = self.remember(memory, torch.cat([readings[-1], inputs], -1))
            readings.append(readings[-1] + self(memory).change)
        return torch.stack(readings, -2)

    def scaled_reward(self, memory: Tensor, context: Tensor) -> Tensor:
        assert self.reward is not None
        return self.reward(torch.cat([self._held(memory), context], -1), per_member=memory.dim() == 4).squeeze(-1)

    def expected_reward(self, memory: Tensor, context: Tensor) -> Tensor:
        """In the logs' units."""
        return self.reward_centre + self.reward_spread * self.scaled_reward(memory, context)

    def ending_logit(self, memory: Tensor) -> Tensor:
        assert self.ending is not None
        return self.ending(self._held(memory), per_member=memory.dim() == 4).squeeze(-1)

    def outside(self, memory: Tensor) -> Tensor:
        """(..., columns): whether the newest row lies past the logged range, by more than a twentieth of it."""
        newest, low, high = memory[..., 0], self.low[:, 0], self.high[:, 0]
        return (2 * newest - low - high).abs() > (1 + 2 * _MARGIN) * (high - low) + 1e-4

    def _held(self, memory: Tensor) -> Tensor:
        return memory.clamp(self.low, self.high).flatten(-2)


def _transition(structure: Structure) -> Tensor:
    """The matrix that takes a column's new value and its memory to its new memory."""
    history, depth = structure.history, structure.depth
    plain = np.zeros((depth + 1, depth))
    plain[:history, :history] = np.eye(history)
    for at, steps in enumerate(structure.filters, history):
        plain[[history, at + 1], at] = 1 / steps, 1 - 1 / steps
    to_differences, from_differences = np.eye(depth), np.eye(depth + 1)
    to_differences[0, 1:], from_differences[1, 2:] = -1, 1
    return torch.tensor(from_differences @ plain @ to_differences, dtype=torch.float32)
