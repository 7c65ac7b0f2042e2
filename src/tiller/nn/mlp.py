"""Multilayer perceptrons, alone or as an ensemble."""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tiller.nn.linear import Linear, relu_stack


class MLP(nn.Module):
    """Maps (..., inputs) to (..., outputs) through `hidden` layers, each followed by an optional norm and `activation`.

    With `members`, it is an ensemble of that many independent networks computed in one call, and gives
    (members, ..., outputs). They share the input, unless `forward` is told that it already has one `per_member`.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        hidden: Sequence[int] = (256, 256),
        *,
        members: int | None = None,
        activation: Callable[[Tensor], Tensor] = torch.relu,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.members, self.activation = members, activation
        self.layers = nn.ModuleList(
            Linear(*sizes, members=members, hidden=0 < i < len(hidden))
            for i, sizes in enumerate(itertools.pairwise([inputs, *hidden, outputs]))
        )
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) if members is None else _EnsembleLayerNorm(width, members)
            for width in (hidden if layer_norm else ())
        )

    def forward(self, x: Tensor, *, per_member: bool = False) -> Tensor:
        if self.members is not None and not per_member:
            x = x.expand(self.members, *x.shape)
        layers = cast(list[Linear], list(self.layers))
        if self.activation is torch.relu and not self.norms:
            return relu_stack(x, layers)
        for i, layer in enumerate(layers[:-1]):
            x = self.activation(self.norms[i](layer(x)) if self.norms else layer(x))
        return layers[-1](x)


class _EnsembleLayerNorm(nn.Module):
    def __init__(self, width: int, members: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, width))
        self.bias = nn.Parameter(torch.zeros(members, width))

    def forward(self, x: Tensor) -> Tensor:
        shape = (len(x), *[1] * (x.dim() - 2), -1)
        return self.bias.view(shape).addcmul(nn.functional.layer_norm(x, x.shape[-1:]), self.weight.view(shape))
