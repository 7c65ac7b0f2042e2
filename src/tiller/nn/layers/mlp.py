"""Multilayer perceptrons, alone or as an ensemble."""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tiller.nn.layers.linear import Linear, Subset


class MLP(nn.Module):
    """Maps (..., inputs) to (..., outputs) through `hidden` layers, each followed by an optional norm and `activation`.

    With `members`, it is an ensemble of that many independent networks computed in one call, and gives
    (members, ..., outputs). They share the input, unless `forward` is told that it already has one `per_member`.
    A `subset` computes only some of them.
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
        self.norms = nn.ModuleList(_LayerNorm(width, members) for width in (hidden if layer_norm else ()))

    def forward(self, x: Tensor, *, per_member: bool = False, subset: Subset = None) -> Tensor:
        layers = cast(list[Linear], list(self.layers))
        if self.members is not None and not per_member:
            x = x.expand(self.members if subset is None else len(layers[0].bias[subset]), *x.shape)
        for layer, norm in itertools.zip_longest(layers[:-1], self.norms):
            x = layer(x, subset)
            x = self.activation(x if norm is None else norm(x, subset))
        return layers[-1](x, subset)


class _LayerNorm(nn.Module):
    def __init__(self, width: int, members: int | None) -> None:
        super().__init__()
        shape = (width,) if members is None else (members, width)
        self.weight, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor, subset: Subset) -> Tensor:
        if self.weight.dim() == 1:
            return nn.functional.layer_norm(x, x.shape[-1:], self.weight, self.bias)
        weight, bias = (self.weight, self.bias) if subset is None else (self.weight[subset], self.bias[subset])
        shape = (len(x), *[1] * (x.dim() - 2), -1)
        return bias.view(shape).addcmul(nn.functional.layer_norm(x, x.shape[-1:]), weight.view(shape))
