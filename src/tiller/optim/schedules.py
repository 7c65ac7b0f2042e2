"""Learning-rate schedules: pure factors of the number of updates already made, and the object that applies them."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from tiller.core.errors import TillerError
from tiller.core.runtime.compiling import uncompiled
from tiller.core.runtime.recording import refuse_replay


def warmup(step: int, warmup_steps: int) -> float:
    """min((step + 1) / warmup_steps, 1): the first update already moves. Zero `warmup_steps` means no warm-up."""
    if warmup_steps < 0:
        raise TillerError(f"warmup_steps must not be negative, got {warmup_steps}.")
    return min((step + 1) / warmup_steps, 1.0) if warmup_steps else 1.0


def linear_decay(step: int, total_steps: int, floor: float = 0.0) -> float:
    """max(1 - step / total_steps, floor): a line that aims at zero and is cut off at the floor."""
    _check_decay(total_steps, floor)
    return max(1 - step / total_steps, floor)


def cosine_decay(step: int, total_steps: int, floor: float = 0.0) -> float:
    """floor + (1 - floor) (1 + cos(pi step / total_steps)) / 2, then the floor (Loshchilov and Hutter, 2017)."""
    _check_decay(total_steps, floor)
    return floor + (1 - floor) * (1 + math.cos(math.pi * min(step / total_steps, 1.0))) / 2


class Scheduler:
    """Holds each parameter group's rate at its own base rate times `factor(steps)`. Call `step()` after each update.

    `factor` is one function, or one per group. Multiply factors to combine them:
    `lambda step: warmup(step, 100) * cosine_decay(step, 10_000)`. Unlike torch's `LambdaLR`, the only state is the
    counter, and loading it sets the rates.
    """

    def __init__(self, optimizer: Optimizer, factor: Callable[[int], float] | Sequence[Callable[[int], float]]) -> None:
        groups = optimizer.param_groups
        self.optimizer = optimizer
        self.factors = [factor] * len(groups) if callable(factor) else list(factor)
        if len(self.factors) != len(groups):
            raise TillerError(f"Got {len(self.factors)} factors for {len(groups)} parameter groups.")
        # Kept in the group, as torch does, so that a later scheduler starts from the base and not the scaled rate.
        self._bases = [float(group.setdefault("initial_lr", float(group["lr"]))) for group in groups]
        self.steps = 0

    @property
    def steps(self) -> int:
        """The updates so far. Setting it sets the rates."""
        refuse_replay("It reads how many steps a scheduler has taken.")
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps = steps
        for group, base, factor in zip(self.optimizer.param_groups, self._bases, self.factors, strict=True):
            set_rate(group, base * factor(steps))

    @uncompiled
    def step(self) -> None:
        """Count one update, and set the rates for the next."""
        self.steps = self._steps + 1

    def state_dict(self) -> dict[str, Tensor]:
        """The number of steps so far."""
        return {"steps": torch.tensor(self.steps)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Go on from a saved number of steps."""
        self.steps = int(state["steps"])


def set_rate(group: dict[str, object], rate: float) -> None:
    """Set a parameter group's rate. A tensor is filled in place, so that a replayed update sees the change."""
    if isinstance(current := group["lr"], Tensor):
        current.fill_(rate)
    else:
        group["lr"] = rate


def _check_decay(total_steps: int, floor: float) -> None:
    if total_steps < 1:
        raise TillerError(f"total_steps must be at least 1, got {total_steps}.")
    if not 0 <= floor <= 1:
        raise TillerError(f"floor is a share of the base rate and must lie in [0, 1], got {floor}.")
