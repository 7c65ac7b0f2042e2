"""Tells a replay that is wrong from one that only rounds otherwise than torch does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from tiller.engine.interpreter import interpret
from tiller.engine.recording import Recording

_SHARE_OF_CHANGE, _SHARE_OF_SIZE = 1e-3, 2e-6
_LEAST_OUTPUT_ERROR = 1e-5  # An output may be what is left when larger terms cancel.
_NUDGE, _MARGIN = 1e-5, 10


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


def beyond_rounding(excess: dict[int, float], expected: Sequence[Tensor], nudged: Sequence[Sequence[Tensor]]) -> bool:
    """Whether an error is larger than what a nudge of the inputs does to torch's own result.

    Rounding can decide a tie, and Adam makes a whole step of a gradient that is nothing but rounding.
    """
    return any(
        error > _MARGIN * max((_distance(each[at], expected[at], finite_only=True) for each in nudged), default=0)
        for at, error in excess.items()
    )


def nudged_results(recording: Recording, written: Sequence[int], rewind: Callable[[], None]) -> Iterator[list[Tensor]]:
    """The `written` buffers and the outputs, from torch on inputs that are moved a little, one way and the other."""
    for sign in (1, -1):
        rewind()
        generator, external = torch.Generator().manual_seed(0), {}
        for buffer, tensor in recording.external.items():
            external[buffer] = tensor.clone()
            if tensor.is_floating_point():
                noise = torch.randn(len(tensor), generator=generator).to(tensor.device)
                external[buffer].mul_(1 + sign * _NUDGE * noise)
        with contextlib.suppress(ValueError, IndexError):  # A nudge may take a value out of its valid range.
            outputs = interpret(recording, external)
            yield [*(external[buffer] for buffer in written), *outputs]


def _distance(first: Tensor, second: Tensor, *, finite_only: bool = False) -> float:
    first, second = first.detach().cpu().double(), second.detach().cpu().double()
    gaps = (first - second).masked_fill((first == second) | (first.isnan() & second.isnan()), 0)
    worst = 0 if finite_only else torch.inf
    return float(gaps.nan_to_num(worst, worst, worst).norm())
