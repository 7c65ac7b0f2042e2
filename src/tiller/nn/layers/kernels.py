"""The precision of matrix products, and the choice of it."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from tiller.core.errors import require_known

Precision: TypeAlias = Literal["auto", "fp32", "bf16"]


@dataclass(frozen=True)
class Kernel:
    """How hidden layers multiply while training."""

    dtype: torch.dtype = torch.float32
    is_rounded: bool = False
    """bf16 on a processor that lacks it, by rounding float32 products. Torch's own is up to 40 times slower there."""
    narrowest: int = 64
    """Narrower layers stay in float32."""

    def __str__(self) -> str:
        return "fp32" if self.dtype == torch.float32 else "rounded-bf16" if self.is_rounded else "bf16"

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        operands = [each.to(self.dtype) for each in (x, weight, bias)]
        return affine(*(each.float() for each in operands)).to(self.dtype) if self.is_rounded else affine(*operands)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """x W^T + b. For an ensemble, all three have a leading axis of members, and `x` has just one more for its rows."""
    return torch.nn.functional.linear(x, weight, bias) if weight.dim() == 2 else bias[:, None].baddbmm(x, weight.mT)


def choose_kernel(precision: Precision = "auto", device: torch.device | str = "cpu") -> Kernel:
    """The kernel for a precision. With "auto", that is bf16 where the hardware has it.

    The choice follows from the processor's features, never from a timing, so one machine always gives one result.
    """
    require_known(precision, ("auto", "fp32", "bf16"), "a precision")
    kind = torch.device(device).type
    if kind == "cpu":
        avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        has_bf16 = avx512 and torch.cpu.get_capabilities().get("avx512_bf16", False)
    else:
        has_bf16 = kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if precision == "bf16":
        return Kernel(torch.bfloat16, is_rounded=kind == "cpu" and not has_bf16)
    # Below this width, a CPU spends more on the conversions and on leaving compiled code than it saves.
    return (
        Kernel(torch.bfloat16, narrowest=128 if kind == "cpu" else 64) if precision == "auto" and has_bf16 else Kernel()
    )
