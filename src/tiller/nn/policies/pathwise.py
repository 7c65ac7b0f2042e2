"""The policy that is trained by gradients through a model."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn
from torch.nn.functional import silu

from tiller.core.batches import Decision, Step
from tiller.core.protocols import Setup
from tiller.core.specs import Box
from tiller.core.trees import Tree
from tiller.nn.layers.encoders import Encoder
from tiller.nn.layers.linear import Linear
from tiller.nn.layers.mlp import MLP
from tiller.nn.scalers import ActionScaler, ObservationScaler


class PathwisePolicy(nn.Module):
    """A linear law plus a small, smooth network. It is deterministic, and starts out doing almost nothing.

    `positions` is where a vector observation holds the positions in force. An action that is `incremental` is then a
    change from its position, which gives integral action and a start without a bump.
    """

    def __init__(
        self, setup: Setup, hidden: Sequence[int], positions: slice | None = None, incremental: Sequence[bool] = ()
    ) -> None:
        super().__init__()
        self.specs, action = setup.specs, setup.specs.action
        assert isinstance(action, Box)
        moments, size = setup.statistics.observations if setup.statistics else None, int(np.prod(action.shape))
        self.scale_observation = ObservationScaler(self.specs.observation, moments)
        self.scale_action, self.encoder = ActionScaler(action), Encoder(setup)
        self.net, self.linear = (
            MLP(self.encoder.features, size, hidden, activation=silu),
            Linear(self.encoder.features, size),
        )
        with torch.no_grad():
            for parameter in (*self.net.layers[-1].parameters(), *self.linear.parameters()):
                parameter.mul_(0.01)
        self.positions = positions if any(incremental) else None
        self.incremental = nn.Buffer(torch.tensor(incremental, dtype=torch.float32), persistent=False)

    def initial_state(self, batch: int) -> Tree:
        return {}

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        features = self.encoder(self.scale_observation(step.observation))
        scaled = (self.net(features) + self.linear(features)).tanh()
        if self.positions is not None:
            scaled = scaled + self.incremental * self.scale_action(step.observation[:, self.positions])
        return Decision(action=self.scale_action.inverse(scaled), state=state)
