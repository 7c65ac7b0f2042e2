"""Operations on whole lists of tensors. The only place in this package that uses torch's private operators."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.adamw import adamw

Tensors: TypeAlias = list[Tensor]
_ONE = torch.ones((), device="cpu")  # Adding a Python number would wrap it in a new tensor for each step count.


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

    @staticmethod
    def adamw_(weights: Tensors, grads: Tensors, states: list[dict[str, Tensor]], group: dict[str, Any]) -> None:
        means, squares, steps, options = _adamw_arguments(states, group)
        adamw(weights, grads, means, squares, [], steps, fused=True, **options)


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

    @staticmethod
    def adamw_(weights: Tensors, grads: Tensors, states: list[dict[str, Tensor]], group: dict[str, Any]) -> None:
        means, squares, steps, options = _adamw_arguments(states, group)
        torch._foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)
        torch._fused_adamw_(weights, grads, means, squares, [], steps, **options)


def _adamw_arguments(states: list[dict[str, Tensor]], group: dict[str, Any]) -> tuple[Tensors, Tensors, Tensors, Any]:
    means, squares, steps = ([state[slot] for state in states] for slot in ("exp_avg", "exp_avg_sq", "step"))
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "maximize")}
    return means, squares, steps, options | {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False}


def probe() -> type[Plain]:
    """`Fused` if this torch still has its operators and they give the right answer, and otherwise `Plain`."""

    def trial(kernels: type[Plain]) -> float:
        x, y = [torch.zeros(1, device="cpu")], [torch.full((1,), 2.0, device="cpu")]
        kernels.copy_(x, list(kernels.scale(y, 3.0)))
        kernels.lerp_(x, y, 0.25)
        kernels.addcmul_(x, y, y)
        kernels.scale_(x, y[0][0])
        state = {"exp_avg": y[0] * 0, "exp_avg_sq": y[0] * 0, "step": _ONE * 0}
        options = {"lr": 0.5, "weight_decay": 0.1, "eps": 1e-8, "maximize": False, "betas": (0.9, 0.99)}
        kernels.adamw_(x, y, [state], options)
        return kernels.norms(x)[0].item()

    try:
        return Fused if trial(Fused) == trial(Plain) else Plain
    except (AttributeError, TypeError, RuntimeError):
        return Plain


foreach = probe()
