"""The Python state that a replay does keep up: delays, and the schedules of learning rates."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tiller import optim
from tiller.core.runtime.periodic import DelayedPart
from tiller.optim.discovery import find_instances


class Counters:
    """Those that `owner` holds. Scheduled rates become tensors, since a number would be fixed in a recording."""

    def __init__(self, owner: object) -> None:
        self._delays: list[Any] = find_instances(owner, DelayedPart)
        self._periodic = [part for part in self._delays if (part.period or 1) > 1]
        self._schedulers = find_instances(owner, optim.Scheduler)
        self._groups = [group for each in self._schedulers for group in each.optimizer.param_groups]

    def rates_as_tensors(self) -> list[Tensor]:
        for group in self._groups:
            device = group["params"][0].device
            dtype = torch.float64 if device.type == "cpu" else torch.float32
            group["lr"] = torch.as_tensor(group["lr"], dtype=dtype, device=device)
        return [group["lr"] for group in self._groups]

    def rates_as_numbers(self) -> None:
        for group in self._groups:
            group["lr"] = float(group["lr"])

    @contextlib.contextmanager
    def showing_numbers(self) -> Iterator[None]:
        """For code that expects rates to be numbers. Those that it leaves alone become the same tensors again."""
        rates = [group["lr"] for group in self._groups]
        self.rates_as_numbers()
        yield
        for group, rate in zip(self._groups, rates, strict=True):
            if group["lr"] == float(rate):
                group["lr"] = rate

    def due(self) -> tuple[bool, ...]:
        """Which delayed parts run at their next call."""
        return tuple([(part.calls + 1) % part.period == 0 for part in self._periodic])

    def values(self) -> list[int]:
        return [part.calls for part in self._delays] + [scheduler.steps for scheduler in self._schedulers]

    def move(self, counts: Sequence[int]) -> None:
        for part, count in zip(self._delays, counts, strict=False):
            part.calls += count
        for scheduler, count in zip(self._schedulers, counts[len(self._delays) :], strict=True):
            if count:
                scheduler.steps += count

    def repeats_a_delay(self, counts: Sequence[int]) -> bool:
        """Then `due` would not tell which of its calls run."""
        return any(count > 1 and part in self._periodic for part, count in zip(self._delays, counts, strict=False))
