"""Numbers as weights over fixed bins, which turns regression into classification (Hafner et al. 2023)."""

import math
from typing import Literal

import torch
from torch import Tensor

from tiller.core.errors import TillerError
from tiller.ops._checks import check_floating
from tiller.ops.transforms import symexp


def two_hot_bins(
    low: float,
    high: float,
    count: int,
    *,
    spacing: Literal["even", "symexp"] = "even",
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Tensor:
    """`count` evenly spaced points from `low` to `high` inclusive, with shape (count,).

    With spacing "symexp" the points then pass through `symexp`, so the limits are in symlog units: DreamerV3's
    `two_hot_bins(-20, 20, 255, spacing="symexp")` spans about -4.9e8 to 4.9e8.
    """
    if count < 2 or not -math.inf < low < high < math.inf:
        raise TillerError(f"Bins need finite low < high and a count of at least 2, got {low}, {high} and {count}.")
    if spacing not in ("even", "symexp"):
        raise TillerError(f"spacing must be 'even' or 'symexp', got {spacing!r}.")
    # Unlike linspace, this makes a symmetric range exactly symmetric, which two_hot_decode relies on.
    index = torch.arange(count, dtype=torch.float64, device="cpu")  # Not every device has float64.
    points = (low * index.flip(0) + high * index) / (count - 1)
    points = (symexp(points) if spacing == "symexp" else points).to(dtype or torch.get_default_dtype())
    return torch.as_tensor(points, device=device)


def two_hot_encode(values: Tensor, bins: Tensor) -> Tensor:
    """Split a weight of 1 between the two bins around each value: (...) to (..., K), for increasing `bins` (K,).

    For b[k] <= x <= b[k+1], bin k+1 gets (x - b[k]) / (b[k+1] - b[k]) and bin k the rest. Values outside the bins are
    clamped (Hafner et al. 2023).
    """
    index, weights = two_hot_neighbours(values, bins)
    return values.new_zeros((*values.shape, len(bins))).scatter_(-1, index, weights)


def two_hot_neighbours(values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """The two entries of each encoding that are not zero: their indices and their weights, both (..., 2)."""
    check_floating(values=values)
    _check_bins(bins)
    x = values.unsqueeze(-1).contiguous()
    below = torch.bucketize(x.detach(), bins[1:-1])
    above = below + 1
    left = bins[below]
    share = ((x - left) / (bins[above] - left)).clamp(0, 1).to(values.dtype)
    return torch.cat([below, above], -1), torch.cat([1 - share, share], -1)


def two_hot_decode(probs: Tensor, bins: Tensor) -> Tensor:
    """sum_k probs[k] bins[k], which undoes `two_hot_encode`: (..., K) to (...) (Hafner et al. 2023)."""
    check_floating(probs=probs)
    _check_bins(bins)
    if probs.shape[-1:] != bins.shape:
        raise TillerError(f"probs has shape {tuple(probs.shape)}, but its last axis must match the {len(bins)} bins.")
    # Mirrored bins are added first. In plain order, rounding at the huge outer symexp bins would swamp a mean near 0.
    terms, half = probs * bins, len(bins) // 2
    total = (terms[..., :half].flip(-1) + terms[..., -half:]).sum(-1)
    return (total + terms[..., half] if len(bins) % 2 else total).to(probs.dtype)


def _check_bins(bins: Tensor) -> None:
    if bins.ndim != 1 or len(bins) < 2:
        raise TillerError(f"bins must be a vector of at least 2 points, got shape {tuple(bins.shape)}.")
