"""Linear layers, alone or as an ensemble."""

import math
from typing import TypeAlias

import torch
from torch import Tensor, nn

from tiller.nn.layers.kernels import Kernel, affine

Subset: TypeAlias = Tensor | slice | None
"""Which members of an ensemble to compute: their indices, a slice, or None for all."""


class Linear(nn.Module):
    """y = x W^T + b, initialised as `torch.nn.Linear` is, on the kernel that `use_kernel` gives it.

    With `members`, it is that many independent layers, and maps (members, ..., inputs) to (members, ..., outputs).
    Only a `hidden` layer, one that neither reads a network's input nor writes its output, may compute in bf16.
    """

    def __init__(self, inputs: int, outputs: int, *, members: int | None = None, hidden: bool = False) -> None:
        super().__init__()
        lead, bound = () if members is None else (members,), 1 / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(*lead, outputs, inputs))
        self.weight.data.uniform_(-bound, bound)  # Only now, so that a huge one is refused before it fills memory.
        self.bias = nn.Parameter(torch.empty(*lead, outputs).uniform_(-bound, bound))
        self.is_hidden = hidden
        self.kernel: Kernel | None = None

    def forward(self, x: Tensor, subset: Subset = None) -> Tensor:
        weight, bias = (self.weight, self.bias) if subset is None else (self.weight[subset], self.bias[subset])
        rows = x if weight.dim() == 2 or x.dim() == 3 else x.reshape(len(weight), -1, x.shape[-1])
        if self.kernel and self.fast_dtype == torch.bfloat16 and x.dtype != torch.float64:
            y = self.kernel.linear(rows, weight, bias).to(x.dtype)
        else:
            y = affine(rows, weight, bias)
        return y if rows is x else y.view(*x.shape[:-1], y.shape[-1])

    @property
    def fast_dtype(self) -> torch.dtype:
        """What it computes in just now. Given that dtype it also answers in it, which spares two conversions."""
        if self.kernel and self.is_hidden and self.training and not torch.compiler.is_compiling():
            return self.kernel.dtype if min(self.weight.shape[-2:]) >= self.kernel.narrowest else torch.float32
        return torch.float32

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, kernel={self.kernel}"


def use_kernel(module: nn.Module, kernel: Kernel | None) -> None:
    """Put every `Linear` in `module` on `kernel` while in training mode. None, and eval mode, mean plain torch."""
    for layer in module.modules():
        if isinstance(layer, Linear):
            layer.kernel = kernel
