"""Argument checks. They read shapes and Python numbers only, so they never wait for a device or break a graph."""

from torch import Tensor

from tiller.core.errors import TillerError


def check_same_shape(**tensors: Tensor) -> None:
    """Refuse what torch would broadcast: (B, 1) with (B,) silently becomes (B, B)."""
    first, *others = tensors.values()
    for other in others:
        if other.shape != first.shape:
            shapes = ", ".join(f"{name} is {tuple(tensor.shape)}" for name, tensor in tensors.items())
            raise TillerError(f"The shapes must be the same, but {shapes}.")


def check_floating(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_floating_point():
            raise TillerError(f"{name} must be floating point, got {tensor.dtype}.")


def check_fraction(**numbers: float) -> None:
    for name, number in numbers.items():
        if not 0 <= number <= 1:
            raise TillerError(f"{name} must be between 0 and 1, got {number}.")


def check_positive(**numbers: float) -> None:
    for name, number in numbers.items():
        if not number > 0:
            raise TillerError(f"{name} must be above 0, got {number}.")
