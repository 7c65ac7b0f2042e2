"""Matrix-product kernels, and the choice between them. The only file in `nn` that calls private torch operators."""

import functools
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

import torch
from torch import Tensor

from tiller.core.errors import require_known

Precision: TypeAlias = Literal["auto", "fp32", "bf16"]
Activation: TypeAlias = Literal["none", "relu", "tanh"]
_ONE = torch.ones((), device="cpu")


@dataclass(frozen=True)
class Kernel:
    """Plain torch, and the twin of every other kernel. Matrices may have a leading axis for an ensemble."""

    name: ClassVar[str] = "torch"
    dtype: torch.dtype = torch.float32
    """What the wide hidden layers compute in."""

    def __str__(self) -> str:
        return f"{self.name}-{'bf16' if self.dtype == torch.bfloat16 else 'fp32'}"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.matmul(left, right)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        y = self.matmul(x, weight.mT).add_(bias if bias.dim() == 1 else bias.unsqueeze(-2))
        return y if activation == "none" else y.relu_() if activation == "relu" else self.tanh_(y)

    def tanh_(self, x: Tensor) -> Tensor:
        return x.tanh_()

    def activation_backward_(self, grad: Tensor, output: Tensor, activation: Activation) -> Tensor:
        return grad.mul_(output > 0 if activation == "relu" else 1 - output.square())


class Aten(Kernel):
    """Torch's own products, with the one-pass gradients that autograd uses inside."""

    name = "aten"

    def tanh_(self, x: Tensor) -> Tensor:
        if x.dtype != torch.float32:
            return x.tanh_()
        y = x.add_(x).sigmoid_()  # Torch's tanh is MKL's, which on AMD processors takes twice as long as all this.
        return y.add_(y).sub_(_ONE)

    def activation_backward_(self, grad: Tensor, output: Tensor, activation: Activation) -> Tensor:
        if activation == "tanh":
            return torch.ops.aten.tanh_backward.grad_input(grad, output, grad_input=grad)
        return torch.ops.aten.threshold_backward.grad_input(grad, output, 0, grad_input=grad)


class Rounded(Aten):
    """bf16 on a processor that lacks it. Its sums are in float32 anyway, and torch's own is up to 40 times slower."""

    name = "rounded"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        return (left.float() @ right.float()).to(left.dtype)


class OneDnn(Aten):
    """oneDNN, which uses AVX-512 on AMD processors where MKL does not, and fuses the bias and the activation."""

    name = "onednn"

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        if left.dtype == torch.bfloat16 or not _is_wide(left, right):  # Torch itself hands bf16 products to oneDNN.
            return left @ right
        return self._fused(left, right.mT, None, "none")

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor, activation: Activation) -> Tensor:
        return (self._fused if _is_wide(x, weight) else super().linear)(x, weight, bias, activation)

    def _fused(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
        if weight.dim() == 2:
            # Given a slice with gaps between its rows, oneDNN takes a reference kernel, hundreds of times slower.
            weight = weight if weight.mT.is_contiguous() else weight.contiguous()
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], "")
        members = range(len(weight))
        return torch.stack(
            [self._fused(x[i], weight[i], bias if bias is None else bias[i], activation) for i in members]
        )


def choose_kernel(precision: Precision = "auto", device: torch.device | str = "cpu") -> Kernel:
    """The fastest kernel for this hardware.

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
    if dtype == torch.bfloat16:
        best: Kernel = OneDnn(dtype) if native_bf16 else Rounded(dtype)
    else:
        best = OneDnn() if avx512 and amd else Aten()
    return next(filter(works, [best, Aten(dtype)]), Kernel(dtype))


@functools.cache
def works(kernel: Kernel) -> bool:
    """Whether this build of torch runs `kernel`, with the results of plain torch."""
    x, weight = torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(0)).to(kernel.dtype)

    def results(k: Kernel) -> Tensor:
        activations: tuple[Activation, ...] = ("relu", "tanh")
        outputs = [k.linear(x, weight, x[0], each) for each in activations]
        gradients = [k.activation_backward_(x.clone(), weight.relu().tanh(), each) for each in activations]
        return torch.stack([k.matmul(x.mT, weight), *outputs, *gradients])

    try:
        tolerance = 200 * torch.finfo(kernel.dtype).eps if kernel.dtype == torch.float32 else 0.25
        return torch.allclose(results(kernel), results(Kernel(kernel.dtype)), atol=tolerance, rtol=0.02)
    except (AttributeError, RuntimeError, TypeError):
        return False


def _is_wide(*matrices: Tensor) -> bool:
    # Below this size oneDNN's cost per call outweighs its speed.
    return all(min(matrix.shape[-2:]) >= 64 for matrix in matrices)
