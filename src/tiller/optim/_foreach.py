"""Operations on whole lists of tensors. The only place in this package that uses torch's private operators."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

Tensors: TypeAlias = list[Tensor]


class Plain:
    """One public torch call per tensor: the reference, and the fallback. Callers turn gradient tracking off."""

    @staticmethod
    def lerp_(targets: Tensors, sources: Tensors, weight: float) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.lerp_(source, weight)

    @staticmethod
    def copy_(targets: Tensors, sources: Tensors) -> None:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    @staticmethod
    def addcmul_(targets: Tensors, firsts: Tensors, seconds: Tensors) -> None:
        for target, first, second in zip(targets, firsts, seconds, strict=True):
            target.addcmul_(first, second)

    @staticmethod
    def scale_(tensors: Tensors, factor: Tensor) -> None:
        for tensor in tensors:
            tensor.mul_(factor)

    @staticmethod
    def scale(tensors: Tensors, factor: Tensor | float) -> Sequence[Tensor]:
        return [tensor * factor for tensor in tensors]

    @staticmethod
    def norms(tensors: Tensors) -> Sequence[Tensor]:
        return [torch.linalg.vector_norm(tensor) for tensor in tensors]


class Fused(Plain):
    """One call per list, which must not be empty."""

    @staticmethod
    def lerp_(targets: Tensors, sources: Tensors, weight: float) -> None:
        torch._foreach_lerp_(targets, sources, weight)

    @staticmethod
    def copy_(targets: Tensors, sources: Tensors) -> None:
        torch._foreach_copy_(targets, sources)

    @staticmethod
    def addcmul_(targets: Tensors, firsts: Tensors, seconds: Tensors) -> None:
        torch._foreach_addcmul_(targets, firsts, seconds)

    @staticmethod
    def scale_(tensors: Tensors, factor: Tensor) -> None:
        torch._foreach_mul_(tensors, factor)

    @staticmethod
    def scale(tensors: Tensors, factor: Tensor | float) -> Sequence[Tensor]:
        return torch._foreach_mul(tensors, factor)

    @staticmethod
    def norms(tensors: Tensors) -> Sequence[Tensor]:
        return torch._foreach_norm(tensors)


def probe() -> type[Plain]:
    """`Fused` if this torch still has its operators and they give the right answer, and otherwise `Plain`."""

    def trial(kernels: type[Plain]) -> float:
        x, y = [torch.zeros(1, device="cpu")], [torch.full((1,), 2.0, device="cpu")]
        kernels.copy_(x, list(kernels.scale(y, 3.0)))
        kernels.lerp_(x, y, 0.25)
        kernels.addcmul_(x, y, y)
        kernels.scale_(x, y[0][0])
        return kernels.norms(x)[0].item()

    try:
        return Fused if trial(Fused) == trial(Plain) else Plain
    except (AttributeError, TypeError, RuntimeError):
        return Plain


foreach = probe()
