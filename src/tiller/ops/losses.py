"""Elementwise losses, their weights, and a mean that ignores padding."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tiller.core.distributed.collectives import mean_over_ranks
from tiller.core.errors import TillerError
from tiller.ops._checks import check_fraction, check_positive, check_same_shape


def expectile_loss(difference: Tensor, expectile: float) -> Tensor:
    """|expectile - 1(d < 0)| d^2, elementwise, for d = target - prediction (Kostrikov et al. 2022).

    Above 0.5 it pulls the prediction towards the larger targets.
    """
    check_fraction(expectile=expectile)
    return _side_weights(difference, expectile) * difference.square()


def quantile_loss(difference: Tensor, quantile: float | Tensor, *, huber: float = 0.0) -> Tensor:
    """|quantile - 1(d < 0)| |d|, elementwise, for d = target - prediction (Dabney et al. 2018).

    `quantile` is a number, or a tensor shaped like `difference`. With `huber` above 0, |d| becomes d^2 / (2 huber)
    within that distance of 0, and |d| - huber / 2 beyond it.
    """
    if isinstance(quantile, Tensor):
        check_same_shape(difference=difference, quantile=quantile)
    else:
        check_fraction(quantile=quantile)
    if not huber >= 0:
        raise TillerError(f"huber must be at least 0, got {huber}.")
    distance = functional.smooth_l1_loss(difference, torch.zeros_like(difference), reduction="none", beta=huber)
    return _side_weights(difference, quantile) * distance


def advantage_weights(advantages: Tensor, *, inverse_temperature: float, max_weight: float) -> Tensor:
    """min(exp(inverse_temperature A), max_weight), elementwise, with no overflow (Peng et al. 2019)."""
    check_positive(max_weight=max_weight)
    # The first clamp keeps exp and its gradient finite. It is loose so that the second gives max_weight exactly.
    return (inverse_temperature * advantages).clamp(max=math.log(max_weight) + 0.1).exp().clamp(max=max_weight)


def masked_mean(values: Tensor, mask: Tensor, *, pooled: bool = False) -> Tensor:
    """The scalar mean of `values` where `mask`, of the same shape, is set; 0 if it is set nowhere.

    Masked entries have no effect, even if they are NaN. In a run on several ranks, `pooled` divides by their mean
    count, so that the averaged gradients are those of the mean over the whole batch.
    """
    check_same_shape(values=values, mask=mask)
    mask = mask.bool()
    # In half precision, the sum and the count would overflow long before the mean does.
    total = torch.where(mask, values, 0).sum(dtype=torch.promote_types(values.dtype, torch.float32))
    count = mean_over_ranks(mask.sum().to(total.dtype)) if pooled else mask.sum()
    mean = total / count.where(count > 0, 1)
    return mean.to(values.dtype) if values.is_floating_point() else mean


def _side_weights(difference: Tensor, level: float | Tensor) -> Tensor:
    return (level - (difference < 0).to(difference.dtype)).abs()
