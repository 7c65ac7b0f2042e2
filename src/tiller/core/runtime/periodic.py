"""How often things happen: report intervals and periodic calls."""

from collections.abc import Callable, Mapping
from typing import Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from tiller.core.errors import TillerError
from tiller.core.runtime.recording import refuse_replay

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def report_interval(
    total: int | None = None, reports: int = 100, *, env_steps: int = 0, num_envs: int = 1, unroll_length: int = 1
) -> int:
    """The iterations between reports, so that a run makes at most `reports` of them: max(ceil(N / reports), 1).

    N is `total` iterations if that is positive, and otherwise env_steps / (num_envs * unroll_length), not rounded.
    """
    for name, value in (("reports", reports), ("num_envs", num_envs), ("unroll_length", unroll_length)):
        if value < 1:
            raise TillerError(f"{name} must be at least 1, got {value}.")
    if total is not None and total > 0:
        return -(-total // reports)
    return max(-(-env_steps // (reports * num_envs * unroll_length)), 1)


class DelayedPart:
    """Acts on every `period`-th call. A replay keeps the count up, but cannot follow code that reads it."""

    period: int | None
    _calls: int

    @property
    def calls(self) -> int:
        refuse_replay("It reads how often a delayed part has been called.")
        return self._calls

    @calls.setter
    def calls(self, calls: int) -> None:
        self._calls = calls


class Periodic(DelayedPart, Generic[_Arguments, _Result]):
    """Runs `function` on calls `period`, 2 * `period` and so on, and gives `None` on the others.

    A period of `None` means never. `calls` counts every call, and is the checkpointed state.
    """

    def __init__(self, function: Callable[_Arguments, _Result], period: int | None) -> None:
        if period is not None and (period < 1 or period % 1):
            raise TillerError(f"period must be a whole number from 1 up, or None for never, got {period}.")
        self.function = function
        self.period = period
        self._calls = 0

    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result | None:
        self._calls += 1
        if self.period is None or self._calls % self.period:
            return None
        return self.function(*args, **kwargs)

    def state_dict(self) -> dict[str, Tensor]:
        """The number of calls so far."""
        return {"calls": torch.tensor(self.calls)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on counting from a saved number of calls."""
        self.calls = int(state["calls"])
