"""Matrix-product kernels, and the choice between them. The only file in `nn` that calls private torch operators."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tiller.core.config import require_known

Precision: TypeAlias = Literal["auto", "fp32", "bf16"]
_quiet_matmul = np.errstate(all="ignore")(np.matmul)  # As silent as torch: the loop reports what is not finite.


@dataclass(frozen=True)
class Kernel:
    """Plain torch, and the twin of every other kernel. Matrices may have a leading axis for an ensemble."""

    name: ClassVar[str] = "torch"
    dtype: torch.dtype = torch.float32
    """What the wide hidden layers compute in."""

    def __str__(self) -> str:
        return f"{self.name}-{'bf16' if self.dtype == torch.bfloat16 else 'fp32'}"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        y = self.matmul(x, weight.mT).add_(bias.unsqueeze(-2))
        return y.relu_() if relu else y

    def relu_backward_(self, grad: Tensor, output: Tensor) -> Tensor:
        return grad.mul_(output > 0)


class Aten(Kernel):
    """Torch's own products, with the one-pass ReLU gradient that autograd uses inside."""

    name = "aten"

    def relu_backward_(self, grad: Tensor, output: Tensor) -> Tensor:
        return torch.ops.aten.threshold_backward.grad_input(grad, output, 0, grad_input=grad)


class OneDnn(Aten):
    """oneDNN, which uses AVX-512 on AMD processors where MKL does not, and fuses the bias and the ReLU."""

    name = "onednn"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype == torch.bfloat16 or not _is_wide(left, right):  # Torch itself hands bf16 products to oneDNN.
            return left @ right
        return self._fused(left, right.mT, None, "none")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor, relu: bool) -> Tensor:
        if _is_wide(x, weight):
            return self._fused(x, weight, bias, "relu" if relu else "none")
        return super().linear(x, weight, bias, relu)

    def _fused(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        if weight.dim() == 2:
            # Given a slice with gaps between its rows, oneDNN takes a reference kernel, hundreds of times slower.
            weight = weight if weight.mT.is_contiguous() else weight.contiguous()
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "")
        members = range(len(weight))
        return torch.stack(
            [self._fused(x[i], weight[i], bias if bias is None else bias[i], activation) for i in members]
        )


class OpenBlas(Aten):
    """NumPy's BLAS, which beats both MKL and oneDNN on AMD processors without AVX-512."""

    name = "openblas"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if left.shape[-1] == 1:  # NumPy does not hand outer products to BLAS.
            return left * right
        product = left.new_empty((*left.shape[:-1], right.shape[-1]))  # Aligned, since MKL's rounding depends on that.
        _quiet_matmul(left.numpy(), right.numpy(), out=product.numpy())
        return product


def choose_kernel(precision: Precision = "auto", device: torch.device | str = "cpu") -> Kernel:
    """The fastest kernel for this hardware and torch's current number of threads.

    The choice follows from the processor's features, never from a timing, so one machine always gives one result.
    """
    require_known(precision, ("auto", "fp32", "bf16"), "a precision")
    if torch.device(device).type != "cpu":
        native = torch.device(device).type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return Kernel(torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32)
    features = torch.cpu.get_capabilities()
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    amd = "AMD" in features.get("cpu_name", "")
    native_bf16 = avx512 and features.get("avx512_bf16", False)
    dtype = torch.bfloat16 if precision == "bf16" or (precision == "auto" and native_bf16) else torch.float32
    candidates: list[Kernel] = []
    if avx512 and (amd or dtype == torch.bfloat16):
        candidates.append(OneDnn(dtype))
    # With more threads, NumPy's pool and torch's would spin against each other.
    if amd and dtype == torch.float32 and torch.get_num_threads() == 1:
        candidates.append(OpenBlas())
    return next(filter(works, [*candidates, Aten(dtype)]), Kernel(dtype))


@functools.cache
def works(kernel: Kernel) -> bool:
    """Whether this build of torch runs `kernel`, with the results of plain torch."""
    x, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(kernel.dtype)

    def results(k: Kernel) -> Tensor:
        y = k.linear(x, weight, x[0], relu=True)
        return torch.stack([y, k.matmul(x.mT, weight), k.relu_backward_(x.clone(), weight.relu())])

    try:
        tolerance = 200 * torch.finfo(kernel.dtype).eps if kernel.dtype == torch.float32 else 0.25
        return torch.allclose(results(kernel), results(Kernel(kernel.dtype)), atol=tolerance, rtol=0.02)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _is_wide(*matrices: Tensor) -> bool:
    # Below this size oneDNN's cost per call outweighs its speed.
    return all(min(matrix.shape[-2:]) >= 64 for matrix in matrices)
