"""Linear layers, and the fast path that runs a stack of them as one autograd node."""

import functools
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tiller.nn.layers.kernels import Activation, Kernel

Subset: TypeAlias = Tensor | slice | None
"""Which members of an ensemble to compute: their indices, a slice, or None for all."""
_FEW_ROWS = 64
_BLOCK_ROWS = 1024  # Far taller activations miss the cache, and their memory is mapped afresh in each update.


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
        self.may_use_bf16 = hidden and min(inputs, outputs) >= 64
        self.kernel: Kernel | None = None

    def forward(self, x: Tensor, subset: Subset = None) -> Tensor:
        return stack(x, [self], subset=subset)

    @property
    def fast_dtype(self) -> torch.dtype:
        """What it computes in just now. Given that dtype it also answers in it, which spares two conversions."""
        fast = self.may_use_bf16 and self.training and not torch.compiler.is_compiling()
        return self.kernel.dtype if self.kernel and fast else torch.float32

    def extra_repr(self) -> str:
        return f"weight={tuple(self.weight.shape)}, kernel={self.kernel}"


def use_kernel(module: nn.Module, kernel: Kernel | None) -> None:
    """Put every `Linear` in `module` on `kernel` while in training mode. None, and eval mode, mean plain torch."""
    for layer in module.modules():
        if isinstance(layer, Linear):
            layer.kernel = kernel


def stack(x: Tensor, layers: Sequence[Linear], activation: Activation = "relu", subset: Subset = None) -> Tensor:
    """Apply `layers` in turn, with `activation` between each two."""
    first = layers[0]
    parameters: list[Tensor] = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
    if subset is not None:
        parameters = [parameter[subset] for parameter in parameters]
    kernel, rank = first.kernel if first.training and not torch.compiler.is_compiling() else None, parameters[0].dim()
    flat = x.dim() == rank or (rank == 2 and not kernel)
    rows = x if flat else x.reshape(*parameters[1].shape[:-1], -1, x.shape[-1])
    if kernel and _suits_fast_path(rows, layers):
        dtypes = [kernel.dtype if layer.may_use_bf16 else torch.float32 for layer in layers]
        run = _FastStack.apply if torch.is_grad_enabled() else functools.partial(_FastStack.forward, None)
        if rows.shape[-2] >= 4 * _BLOCK_ROWS and rows.is_cpu and len(layers) > 1:
            y = torch.cat(
                [run(kernel, dtypes, activation, part, *parameters) for part in rows.split(_BLOCK_ROWS, -2)], -2
            )
        else:
            y = run(kernel, dtypes, activation, rows, *parameters)
    else:
        y = _plain_stack(rows, parameters, activation)
    return y if flat else y.view(*x.shape[:-1], y.shape[-1])


def _suits_fast_path(rows: Tensor, layers: Sequence[Linear]) -> bool:
    if rows.dtype != torch.float32:
        return rows.dtype == layers[0].fast_dtype
    # One layer on a few rows, as in a recurrent step, costs less than the call of a custom node.
    return len(layers) > 1 or rows.shape[-2] >= _FEW_ROWS


def _plain_stack(x: Tensor, parameters: Sequence[Tensor], activation: Activation) -> Tensor:
    for at in range(0, len(parameters), 2):
        weight, bias = parameters[at : at + 2]
        if at:
            x = x.relu() if activation == "relu" else x.tanh()
        x = nn.functional.linear(x, weight, bias) if weight.dim() == 2 else bias[:, None].baddbmm(x, weight.mT)
    return x


def _cast(x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # Even a `to` that does nothing costs microseconds.


class _FastStack(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, dtypes: list[torch.dtype], activation: Activation, x: Tensor, *parameters: Tensor
    ) -> Tensor:
        y, operands = x, []
        for i, dtype in enumerate(dtypes):
            y, weight, bias = _cast(y, dtype), _cast(parameters[2 * i], dtype), _cast(parameters[2 * i + 1], dtype)
            operands += [y, weight]
            y = kernel.linear(y, weight, bias, activation if i < len(dtypes) - 1 else "none")
        if ctx is not None:
            ctx.kernel, ctx.activation = kernel, activation
            ctx.save_for_backward(*operands, x, *parameters)
        return _cast(y, x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kernel, needed, saved = ctx.kernel, ctx.needs_input_grad[3:], ctx.saved_tensors
        operands, inputs = saved[: -len(needed)], saved[-len(needed) :]
        if torch.is_grad_enabled():  # A second derivative is coming, and that needs autograd's own graph.
            wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
            y = _plain_stack(_cast(inputs[0]), inputs[1:], ctx.activation)
            found = iter(torch.autograd.grad(y, wanted, _cast(grad), create_graph=True))
            return None, None, None, *(next(found) if need else None for need in needed)
        grads: list[Tensor | None] = [None] * len(needed)
        grad = grad.contiguous()
        for at in reversed(range(0, len(operands), 2)):
            x, weight = operands[at : at + 2]
            grad = _cast(grad, x.dtype)
            if needed[at + 1] and x.shape[-1] < _FEW_ROWS <= grad.shape[-1]:  # MKL is slow to give few columns.
                grads[at + 1] = _cast(kernel.matmul(x.mT, grad)).mT.contiguous()
            elif needed[at + 1]:
                grads[at + 1] = _cast(kernel.matmul(grad.mT, x))
            if needed[at + 2]:
                grads[at + 2] = _cast(grad.sum(-2))
            if at:
                grad = kernel.activation_backward_(kernel.matmul(grad, weight), x, ctx.activation)
            elif needed[0]:
                grads[0] = _cast(kernel.matmul(grad, weight), inputs[0].dtype)
        return None, None, None, *grads
