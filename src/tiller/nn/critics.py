"""Value functions of scaled observations and actions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from tiller.core.protocols import Setup
from tiller.core.specs import Discrete, flat_size
from tiller.core.trees import Tree
from tiller.nn.layers.encoders import Encoder
from tiller.nn.layers.linear import Subset
from tiller.nn.layers.mlp import MLP


class ValueFunction(nn.Module):
    """V(s): maps scaled observations with leading shape (...) to (...)."""

    def __init__(
        self, setup: Setup, hidden: Sequence[int] = (256, 256), *, activation: Callable[[Tensor], Tensor] = torch.relu
    ) -> None:
        super().__init__()
        self.encoder = Encoder(setup)
        self.net = MLP(self.encoder.features, 1, hidden, activation=activation)

    def forward(self, observation: Tree) -> Tensor:
        return self.net(self.encoder(observation)).squeeze(-1)


class QFunction(nn.Module):
    """An ensemble of Q(s, a) on one encoder: maps scaled observations and scaled actions to (members, ...).

    Actions may have extra leading axes of samples, which follow the members' axis in the result. With no discrete
    action given, it values them all, along a last axis.
    """

    def __init__(
        self, setup: Setup, hidden: Sequence[int] = (256, 256), *, members: int = 2, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.discrete = isinstance(setup.specs.action, Discrete)
        self.encoder = Encoder(setup)
        features, actions = self.encoder.features, flat_size(setup.specs.action)
        inputs, outputs = (features, actions) if self.discrete else (features + actions, 1)
        self.net = MLP(inputs, outputs, hidden, members=members, layer_norm=layer_norm)

    def forward(self, observation: Tree, action: Tensor | None = None, *, subset: Subset = None) -> Tensor:
        features = self.encoder(observation)
        if action is None:
            return self.net(features, subset=subset)
        if self.discrete:
            values = self.net(features, subset=subset)
            if (samples := action.dim() - features.dim() + 1) > 0:
                values = values[:, *(None,) * samples].expand(-1, *action.shape, -1)
            return at_action(values, action)
        return self.net(torch.cat([features.expand(*action.shape[:-1], -1), action], -1), subset=subset).squeeze(-1)


def at_action(values: Tensor, action: Tensor) -> Tensor:
    """From `values` (..., n), those of the indices `action`, which may lack leading axes such as an ensemble's."""
    return values.gather(-1, action.expand(values.shape[:-1]).unsqueeze(-1)).squeeze(-1)
