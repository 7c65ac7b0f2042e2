"""Fixed non-linear maps."""

import torch
from torch import Tensor
from torch.nn import functional

from tiller.core.errors import TillerError


def symlog(x: Tensor) -> Tensor:
    """sign(x) ln(1 + |x|), elementwise: the identity near 0, logarithmic far from it (Hafner et al. 2023)."""
    sign = _sign(x)
    return sign * torch.log1p(sign * x)


def symexp(x: Tensor) -> Tensor:
    """sign(x) (exp|x| - 1), elementwise: the inverse of `symlog` (Hafner et al. 2023)."""
    sign = _sign(x)
    return sign * torch.expm1(sign * x)


def geglu(x: Tensor) -> Tensor:
    """a GELU(b), where a and b are the halves of the last axis: (..., 2N) to (..., N) (Shazeer 2020)."""
    if x.ndim == 0 or x.shape[-1] % 2:
        raise TillerError(f"geglu halves the last axis, so its size must be even, got shape {tuple(x.shape)}.")
    value, gate = x.chunk(2, dim=-1)
    return value * functional.gelu(gate)


def _sign(x: Tensor) -> Tensor:
    # Never 0: with torch.sign and abs, the gradient at 0 would be 0 rather than 1.
    return 1 - 2 * (x < 0).to(x.dtype)
