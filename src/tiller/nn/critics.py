"""Value functions of scaled observations and actions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tiller.core.protocols import Setup
from tiller.core.specs import Discrete, flat_size
from tiller.core.trees import Tree
from tiller.nn.encoders import Encoder
from tiller.nn.mlp import MLP


class ValueFunction(nn.Module):
    """V(s): maps scaled observations with leading shape (...) to (...)."""

    def __init__(self, setup: Setup, hidden: Sequence[int] = (256, 256), *, layer_norm: bool = False) -> None:
        super().__init__()
        self.encoder = Encoder(setup)
        self.net = MLP(self.encoder.features, 1, hidden, layer_norm=layer_norm)

    def forward(self, observation: Tree) -> Tensor:
        return self.net(self.encoder(observation)).squeeze(-1)


class QFunction(nn.Module):
    """An ensemble of Q(s, a) on one encoder: maps scaled observations and scaled actions to (members, ...)."""

    def __init__(
        self, setup: Setup, hidden: Sequence[int] = (256, 256), *, members: int = 2, layer_norm: bool = False
    ) -> None:
        super().__init__()
        self.discrete = isinstance(setup.specs.action, Discrete)
        self.encoder = Encoder(setup)
        features, actions = self.encoder.features, flat_size(setup.specs.action)
        inputs, outputs = (features, actions) if self.discrete else (features + actions, 1)
        self.net = MLP(inputs, outputs, hidden, members=members, layer_norm=layer_norm)

    def forward(self, observation: Tree, action: Tensor) -> Tensor:
        features = self.encoder(observation)
        if not self.discrete:
            return self.net(torch.cat([features, action], -1)).squeeze(-1)
        values = self.net(features)
        return values.gather(-1, action.expand(len(values), *action.shape).unsqueeze(-1)).squeeze(-1)
