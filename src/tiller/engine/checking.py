"""Tells a replay that is wrong from one that only rounds otherwise than torch does."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tiller.core.distributed.collectives import sum_over_ranks_
from tiller.engine.interpreter import interpret
from tiller.engine.recording import Recording

_SHARE_OF_CHANGE, _SHARE_OF_SIZE = 1e-3, 2e-6
_LEAST_OUTPUT_ERROR = 1e-5  # An output may be what is left when larger terms cancel.
_NUDGE, _MARGIN = 1e-5, 10
_EXCHANGE = inspect.unwrap(sum_over_ranks_)


def excess_errors(found: Sequence[Tensor], expected: Sequence[Tensor], before: Sequence[Tensor]) -> dict[int, float]:
    """The error of each tensor that is off by more than a small share of its change. Those not in `before` are new."""
    excess = {}
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        size = _distance(theirs, torch.zeros_like(theirs), finite_only=True)
        if at < len(before):
            allowed = _SHARE_OF_CHANGE * _distance(theirs, before[at], finite_only=True) + _SHARE_OF_SIZE * size
        else:
            allowed = _SHARE_OF_CHANGE * size + _LEAST_OUTPUT_ERROR * theirs.numel() ** 0.5
        if (error := _distance(ours, theirs)) > (allowed if theirs.is_floating_point() else 0):
            excess[at] = error
    return excess


def beyond_rounding(
    excess: dict[int, float], recording: Recording, written: Sequence[int], rewind: Callable[[], None]
) -> bool:
    """Whether an error is larger than what a nudge of the inputs, one way or the other, does to torch's own result.

    Rounding can decide a tie, and Adam makes a whole step of a gradient that is nothing but rounding.
    """
    # Other ranks are not doing this, so there is no one to exchange with.
    alone = dataclasses.replace(recording, calls=[call for call in recording.calls if call.function is not _EXCHANGE])

    def results(nudge: float) -> list[Tensor]:
        rewind()
        generator = torch.Generator().manual_seed(0)
        external = {buffer: _nudged(tensor, nudge, generator) for buffer, tensor in recording.external.items()}
        outputs = interpret(alone, external)
        return [*(external[buffer] for buffer in written), *outputs]

    usual, nudged = results(0), []
    for nudge in (_NUDGE, -_NUDGE):
        with contextlib.suppress(Exception):  # It may take a value out of its valid range.
            nudged.append(results(nudge))
    return any(
        error > _MARGIN * max((_distance(each[at], usual[at], finite_only=True) for each in nudged), default=0)
        for at, error in excess.items()
    )


def _nudged(tensor: Tensor, share: float, generator: torch.Generator) -> Tensor:
    """A copy. Whole numbers stay as they are, since they may be flags or counts."""
    if not tensor.is_floating_point():
        return tensor.clone()
    noise = torch.randn(len(tensor), generator=generator).to(tensor.device)
    return tensor.where(tensor == tensor.round(), (tensor * (1 + share * noise)).to(tensor.dtype))


def _distance(first: Tensor, second: Tensor, *, finite_only: bool = False) -> float:
    first, second = first.detach().cpu().double(), second.detach().cpu().double()
    gaps = (first - second).masked_fill((first == second) | (first.isnan() & second.isnan()), 0)
    worst = 0 if finite_only else torch.inf
    return float(gaps.nan_to_num(worst, worst, worst).norm())
