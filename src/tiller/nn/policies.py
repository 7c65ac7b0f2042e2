"""A memoryless policy, and the step from a network's outputs to an action that policies share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from tiller import ops
from tiller.core.batches import Decision, Step
from tiller.core.errors import TillerError
from tiller.core.protocols import Setup
from tiller.core.specs import Discrete, flat_size
from tiller.core.trees import Tree
from tiller.nn.encoders import Encoder
from tiller.nn.mlp import MLP
from tiller.nn.scalers import ActionScaler, ObservationScaler


def legal_categorical(logits: Tensor, action_mask: Tensor | None = None) -> Categorical:
    """The softmax of `logits` (..., n) over the legal actions."""
    return Categorical(logits=ops.masked_log_softmax(logits, action_mask), validate_args=False)


def require_legal_action(step: Step) -> None:
    """Refuse to act where the mask allows nothing. Training tolerates such rows, since padding has them."""
    if step.action_mask is not None and not torch.compiler.is_compiling() and not step.action_mask.any(-1).all():
        raise TillerError("The action mask allows no action, so there is nothing to choose.")


class MLPPolicy(nn.Module):
    """A `Policy` without memory: scalers, an encoder and an MLP.

    Discrete actions are categorical. Continuous ones are normal in scaled units, with the tanh of the MLP's output as
    the mean and a learned deviation for each dimension.
    """

    def __init__(self, setup: Setup, hidden: Sequence[int] = (256, 256)) -> None:
        super().__init__()
        self.specs = specs = setup.specs
        moments = setup.statistics.observations if setup.statistics else None
        self.scale_observation = ObservationScaler(specs.observation, moments)
        self.scale_action = ActionScaler(specs.action)
        self.encoder = Encoder(setup)
        self.net = MLP(self.encoder.features, flat_size(specs.action), hidden)
        self.log_std = (
            None if isinstance(specs.action, Discrete) else nn.Parameter(torch.zeros(flat_size(specs.action)))
        )

    def forward(self, scaled_observation: Tree, action_mask: Tensor | None = None) -> Distribution:
        """The distribution of the scaled action."""
        outputs = self.net(self.encoder(scaled_observation))
        if self.log_std is None:
            return legal_categorical(outputs, action_mask)
        normal = Normal(outputs.tanh(), self.log_std.clamp(-5, 2).exp(), validate_args=False)
        return Independent(normal, 1, validate_args=False)

    def initial_state(self, batch: int) -> Tree:
        return {}

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        require_legal_action(step)
        choice = self(self.scale_observation(step.observation), step.action_mask)
        return Decision(action=self.scale_action.inverse(choice.sample() if explore else choice.mode), state=state)
