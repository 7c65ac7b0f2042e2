"""Natural-gradient steps without forming a matrix, as in TRPO (Schulman et al. 2015)."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from tiller.core.errors import TillerError
from tiller.ops._checks import check_positive, check_same_shape


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], b: Tensor, *, iterations: int = 10, tolerance: float = 1e-6
) -> Tensor:
    """Solve A x = b for a symmetric positive definite A, given `product(v)` = A v (Hestenes and Stiefel 1952).

    `b` and the result are (..., N), one system a row. A row stops changing once |b - A x| <= tolerance |b|, or when it
    meets curvature that is not positive and finite; if that happens at once, its result is 0. `product` is always
    called `iterations` times, since stopping early would have to wait for the device.
    """
    check_positive(iterations=iterations)
    x, residual, direction = torch.zeros_like(b), b, b
    error = _dot(b, b)
    enough = tolerance**2 * error
    active = error > 0
    for _ in range(iterations):
        bent = product(direction)
        check_same_shape(b=b, product=bent)
        curvature = _dot(direction, bent)
        active = active & (error > enough) & (curvature > 0) & (error / curvature + curvature).isfinite()
        step = torch.where(active, error, 0) / torch.where(active, curvature, 1)
        x = x + step * direction
        residual = residual - step * torch.where(active, bent, 0)
        previous, error = error, _dot(residual, residual)
        direction = residual + torch.where(active, error, 0) / torch.where(active, previous, 1) * direction
    return x


def hessian_vector_product(
    output: Tensor, parameters: Iterable[Tensor], *, damping: float = 0.0
) -> Callable[[Tensor], Tensor]:
    """The function v -> (H + damping I) v, where H is the Hessian of the scalar `output` (Pearlmutter 1994).

    v and the result are (N,): all of `parameters`, flattened and joined in order. H is 0 for those that are frozen or
    unused. The first backward pass is made once, here, and shared by every product; `.grad` is left alone.
    """
    tensors = list(parameters)
    if output.ndim or not tensors:
        raise TillerError(f"Expected a scalar and its parameters, got shape {tuple(output.shape)} and {len(tensors)}.")
    with torch.enable_grad():
        gradient = _flat_gradient(output, torch.ones_like(output), tensors, create_graph=True)

    def product(vector: Tensor) -> Tensor:
        check_same_shape(parameters=gradient, vector=vector)
        return _flat_gradient(gradient, vector, tensors, create_graph=False) + damping * vector

    return product


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _flat_gradient(output: Tensor, weights: Tensor, tensors: list[Tensor], *, create_graph: bool) -> Tensor:
    found: dict[Tensor, Tensor] = {}
    if output.requires_grad and (free := [tensor for tensor in tensors if tensor.requires_grad]):
        grads = torch.autograd.grad(
            output, free, weights, retain_graph=True, create_graph=create_graph, materialize_grads=True
        )
        found = dict(zip(free, grads, strict=True))
    return torch.cat([(found[tensor] if tensor in found else torch.zeros_like(tensor)).flatten() for tensor in tensors])
