"""Guards around a policy: which readings it may act on, and how far its actions may go.

`exporting/source/step.py` says the same in C and Structured Text, and each export is compared with this.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tiller.core.trees import Array, Tree, map_tree
from tiller.tasks.task import Tag

OK, OUTSIDE_LOGS, BAD_READING = 0, 1, 2
MOST_EASING = 10
"""The most steps over which an action with no move limit returns from a guard's position to the policy's."""
LARGEST = 3e38
"""Stands in for infinity. It is a float32 that every compiler takes."""
HUGE = 1e12
"""Stands in for the range of a reading that no log shows. Anything larger might overflow in a network."""
_MARGIN, _STEADY_MARGIN = 0.25, 0.01

Coverage: TypeAlias = Mapping[str, Mapping[str, Sequence[float]]]
"""For each leaf of the observation, by its dotted path, the `low` and `high` that the logs covered of each element."""


def with_margin(low: Array, high: Array) -> tuple[Array, Array]:
    """The range beyond which a reading is well outside logs that ran from `low` to `high`."""
    margin = np.where(high > low, _MARGIN * (high - low), _STEADY_MARGIN * np.abs(high))
    return low - margin, high + margin


def join_coverage(one: Coverage | None, other: Coverage | None) -> Coverage | None:
    if not one or not other:
        return one or other
    picks = {"low": np.minimum, "high": np.maximum}
    return {
        path: {end: pick(ends[end], other.get(path, ends)[end]).tolist() for end, pick in picks.items()}
        for path, ends in one.items()
    }


class ReadingGuard(nn.Module):
    """Gives each of a batch of readings (B, N) its status. It compares in float32, as a controller does."""

    def __init__(self, valid: tuple[Array, Array], usual: tuple[Array, Array]) -> None:
        super().__init__()
        self.valid_low, self.valid_high, self.usual_low, self.usual_high = (
            _constant(np.clip(ends, -LARGEST, LARGEST), torch.float32) for ends in (*valid, *usual)
        )

    def forward(self, readings: Tensor) -> Tensor:
        readings = readings.float()
        valid = (readings >= self.valid_low) & (readings <= self.valid_high)  # False for NaN.
        unusual = (readings < self.usual_low) | (readings > self.usual_high)
        return torch.where(valid, unusual.int(), BAD_READING)


class ActionGuard(nn.Module):
    """Keeps actions within their bounds and move limits, and holds them or takes them to their fallback."""

    def __init__(self, actions: Sequence[Tag], dtype: torch.dtype) -> None:
        super().__init__()
        low, high, max_move, fallback = (
            np.array([getattr(tag, key) for tag in actions], float) for key in ("low", "high", "max_move", "fallback")
        )
        self.limited, self.falls_back = (_constant(~np.isnan(each), torch.bool) for each in (max_move, fallback))
        # Both are drawn in a little, so that they still hold once a position is rounded to float32.
        rounding = np.spacing(np.maximum(-low, high).astype(np.float32))
        max_move = np.where(np.isnan(max_move), 2 * (high - low), max_move - np.minimum(rounding, max_move / 1000))
        low, high = _rounded_towards(low, high), _rounded_towards(high, low)
        self.low, self.high, self.max_move = (_constant(each, dtype) for each in (low, high, max_move))
        self.rest = _constant(np.where(np.isnan(fallback), (low + high) / 2, fallback).clip(low, high), dtype)
        """The fallback, or else the middle of the bounds."""

    def forward(self, wanted: Tensor, position: Tensor, ok: Tensor, easing: Tensor) -> tuple[Tensor, Tensor]:
        """The actions (B, A), and the next `easing` (B,). `position` lies within the bounds.

        `easing` grows with each guarded step: the longer a guard has had an action, the more gently it gives it back.
        """
        eased = wanted + (position - wanted) * (easing / (1 + easing))[:, None]
        guarded = torch.where(self.falls_back, self.rest, position)
        target = torch.where(ok[:, None], torch.where(self.limited, wanted, eased), guarded)
        action = self.bounded(target.maximum(position - self.max_move).minimum(position + self.max_move))
        return action, torch.where(ok, easing - 1, easing + 1).clamp(0, MOST_EASING)

    def bounded(self, actions: Tensor) -> Tensor:
        return actions.maximum(self.low).minimum(self.high)


def worst_status(statuses: Tensor, chosen: Tensor) -> Tensor:
    """A step's status, from its readings' (B, N). An action (B, A) that is not finite counts as a bad reading."""
    return torch.cat([statuses, BAD_READING * (~(chosen.float().abs() <= LARGEST)).int()], 1).amax(1)


def where_ok(ok: Tensor, new: Tree, old: Tree) -> Tree:
    """`new` in the rows that are `ok`. A leaf that is the same in both stays so, which keeps it out of an export."""

    def choose(one: Tensor, other: Tensor) -> Tensor:
        if one is other:
            return one
        rows = ok.reshape(-1, *[1] * (one.dim() - 1))
        # onnxruntime has no `where` for booleans.
        return (rows & one) | (~rows & other) if one.dtype == torch.bool else torch.where(rows, one, other)

    return map_tree(choose, new, old)


def _rounded_towards(bound: Array, other: Array) -> Array:
    near = bound.astype(np.float32)
    beyond = np.sign(near - bound) * np.sign(other - bound) < 0
    return np.where(beyond, np.nextafter(near, other.astype(np.float32)), near).astype(float)


def _constant(values: Any, dtype: torch.dtype) -> Tensor:
    return nn.Buffer(torch.tensor(values, dtype=dtype), persistent=False)
