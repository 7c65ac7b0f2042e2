"""Parameters and gradients as one vector, for second-order methods, evolution strategies and parameter servers.

Each function takes a module or its tensors, and all use one layout: every parameter once, in order, frozen ones too.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tiller.core.errors import TillerError


def flat_parameters(parameters: nn.Module | Iterable[Tensor]) -> Tensor:
    """A detached copy of the parameters, shape (N,)."""
    return torch.cat([parameter.detach().flatten() for parameter in _listed(parameters)])


def set_flat_parameters(parameters: nn.Module | Iterable[Tensor], vector: Tensor) -> None:
    """Copy `vector`, shape (N,), into the parameters. They keep their own storage, dtype and device."""
    for parameter, piece in _split(vector, _listed(parameters)):
        parameter.detach().copy_(piece)


def flat_gradients(
    parameters: nn.Module | Iterable[Tensor],
    of: Tensor | None = None,
    *,
    create_graph: bool = False,
    retain_graph: bool | None = None,
) -> Tensor:
    """Gradients as one vector, shape (N,), with zeros for frozen and unused parameters.

    Without `of`, it is a copy of each `.grad`. With it, it is the gradient of that scalar, `.grad` is left alone, and
    `create_graph` makes the result differentiable.
    """
    listed = _listed(parameters)
    if of is None:
        gradients = [parameter.grad if parameter.requires_grad else None for parameter in listed]
    elif of.numel() != 1:
        raise TillerError(f"Only a scalar has a flat gradient, got shape {tuple(of.shape)}.")
    else:
        live = [parameter for parameter in listed if parameter.requires_grad and of.requires_grad]
        found = torch.autograd.grad(of, live, None, retain_graph, create_graph, allow_unused=True) if live else ()
        by_id = dict(zip(map(id, live), found, strict=True))
        gradients = [by_id.get(id(parameter)) for parameter in listed]
    pairs = zip(listed, gradients, strict=True)
    return torch.cat([each.new_zeros(each.numel()) if grad is None else grad.flatten() for each, grad in pairs])


def set_flat_gradients(parameters: nn.Module | Iterable[Tensor], vector: Tensor) -> None:
    """Set each `.grad` to a copy of its part of `vector`, shape (N,). Frozen parameters get none."""
    for parameter, piece in _split(vector, _listed(parameters)):
        parameter.grad = torch.empty_like(parameter).copy_(piece) if parameter.requires_grad else None


def _listed(parameters: nn.Module | Iterable[Tensor]) -> list[Tensor]:
    if isinstance(parameters, nn.Module):
        parameters = parameters.parameters()
    elif isinstance(parameters, Tensor):  # iterating would give its rows
        parameters = [parameters]
    if not (listed := list({id(parameter): parameter for parameter in parameters}.values())):
        raise TillerError("There are no parameters. An iterator such as `module.parameters()` serves only once.")
    return listed


def _split(vector: Tensor, parameters: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    sizes = [parameter.numel() for parameter in parameters]
    if vector.shape != (sum(sizes),):
        raise TillerError(f"The parameters need a vector of shape ({sum(sizes)},), got {tuple(vector.shape)}.")
    pieces = vector.detach().split(sizes)
    return [(parameter, piece.view(parameter.shape)) for parameter, piece in zip(parameters, pieces, strict=True)]
