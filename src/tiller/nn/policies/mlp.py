"""Policies made of scalers, an encoder and an MLP. They differ in what the MLP's outputs mean."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from tiller import ops
from tiller.core.batches import Decision, Step
from tiller.core.errors import TillerError
from tiller.core.protocols import Setup
from tiller.core.runtime.recording import opaque
from tiller.core.specs import Box, MultiDiscrete, Spec, flat_size
from tiller.core.trees import Tree
from tiller.nn.distributions import LeanCategorical, TanhNormal
from tiller.nn.layers.encoders import Encoder
from tiller.nn.layers.mlp import MLP
from tiller.nn.scalers import ActionScaler, ObservationScaler


def legal_categorical(logits: Tensor, action_mask: Tensor | None = None) -> Categorical:
    """The softmax of `logits` (..., n) over the legal actions."""
    log_probs = ops.masked_log_softmax(logits, action_mask)
    if action_mask is not None:
        # The entropy's gradient multiplies these by its weight, and the lowest finite number would overflow to NaN.
        log_probs = log_probs.clamp(min=-math.sqrt(torch.finfo(log_probs.dtype).max))
    return LeanCategorical(log_probs)


def discrete_choice(logits: Tensor, spec: Spec, action_mask: Tensor | None) -> Distribution:
    """The distribution of a discrete action, or of a multi-discrete one whose logits and masks lie end to end."""
    if not isinstance(spec, MultiDiscrete):
        return legal_categorical(logits, action_mask)
    legal = torch.ones_like(logits, dtype=torch.bool) if action_mask is None else action_mask
    choices = legal_categorical(_side_by_side(logits, spec.sizes), _side_by_side(legal, spec.sizes))
    return Independent(choices, 1, validate_args=False)


def log_probs_of(choice: Distribution) -> Tensor | None:
    """What `Decision.log_probs` holds. Continuous actions have none."""
    choices = choice.base_dist if isinstance(choice, Independent) else choice
    return choices.logits if isinstance(choices, Categorical) else None


def tanh_normal(outputs: Tensor) -> TanhNormal:
    """From (..., 2A): the first half is the location, and the second the log deviation, kept within (-5, 2)."""
    location, free = outputs.chunk(2, -1)
    return TanhNormal(location, (3.5 * free.tanh() - 1.5).exp())


def _clipped_mean(mean: Tensor, deviation: Tensor) -> Tensor:
    """The mean of a normal draw after it is clipped to [-1, 1]."""
    z = torch.stack([mean + 1, mean - 1]) / deviation
    excess = deviation * (z * (1 + (z / math.sqrt(2)).erf()) / 2 + (-z.square() / 2).exp() / math.sqrt(2 * math.pi))
    return excess[0] - excess[1] - 1


def require_legal_action(step: Step, spec: Spec | None = None) -> None:
    """Refuse to act where the mask allows nothing. Training tolerates such rows, since padding has them."""
    if step.action_mask is None or torch.compiler.is_compiling():
        return
    legal = _side_by_side(step.action_mask, spec.sizes) if isinstance(spec, MultiDiscrete) else step.action_mask
    _require_any(legal)


@opaque
def _require_any(legal: Tensor) -> None:
    if not legal.any(-1).all():
        raise TillerError("The action mask allows no action, so there is nothing to choose.")


class _MLPPolicyBase(nn.Module):
    def __init__(
        self, setup: Setup, outputs: int, hidden: Sequence[int], *, running: bool = False, extra: int = 0, **mlp: Any
    ) -> None:
        super().__init__()
        self.specs = specs = setup.specs
        moments = setup.statistics.observations if setup.statistics else None
        self.scale_observation = ObservationScaler(specs.observation, moments, "running" if running else "standard")
        self.scale_action = ActionScaler(specs.action)
        self.encoder = Encoder(setup)
        self.net = MLP(self.encoder.features + extra, outputs, hidden, **mlp)

    def initial_state(self, batch: int) -> Tree:
        return {}


class MLPPolicy(_MLPPolicyBase):
    """A stochastic `Policy`. Discrete actions are categorical.

    Continuous ones are normal in scaled units, with the tanh of the MLP's output as the mean and a learned deviation
    for each dimension; or, if `squashed`, tanh-normal with a deviation that depends on the observation. `running`
    scales observations by running statistics. `memory` is the size of a GRU whose state the MLP also reads.

    A policy that learns `from_own_draws` has only ever been paid for clipped ones. Its best action is then their mean,
    since near a bound the normal's own mean is stronger than anything it is used to.
    """

    def __init__(
        self,
        setup: Setup,
        hidden: Sequence[int] = (256, 256),
        *,
        activation: Callable[[Tensor], Tensor] = torch.relu,
        squashed: bool = False,
        running: bool = False,
        memory: int = 0,
        from_own_draws: bool = False,
    ) -> None:
        size, continuous = flat_size(setup.specs.action), isinstance(setup.specs.action, Box)
        outputs = 2 * size if squashed and continuous else size
        super().__init__(setup, outputs, hidden, running=running, extra=memory, activation=activation)
        self.log_std = nn.Parameter(torch.zeros(size)) if continuous and not squashed else None
        self.from_own_draws = from_own_draws
        self.memory = nn.GRUCell(self.encoder.features, memory) if memory else None

    def forward(self, scaled_observation: Tree, action_mask: Tensor | None = None) -> Distribution:
        """The distribution of the scaled action. A policy with memory needs `remember` and `choice` instead."""
        return self.choice(self.encoder(scaled_observation), action_mask)

    def choice(self, features: Tensor, action_mask: Tensor | None = None) -> Distribution:
        """The distribution of the scaled action, from the encoder's features joined with any memory."""
        outputs, spec = self.net(features), self.specs.action
        if self.log_std is not None:
            normal = Normal(outputs.tanh(), self.log_std.clamp(-5, 2).exp(), validate_args=False)
            return Independent(normal, 1, validate_args=False)
        return tanh_normal(outputs) if isinstance(spec, Box) else discrete_choice(outputs, spec, action_mask)

    def remember(self, features: Tensor, state: Tree) -> tuple[Tensor, Tree]:
        """One step of the memory: features (B, F) joined with the new memory, and the new state."""
        if self.memory is None:
            return features, state
        memory = self.memory(features, state["memory"])
        return torch.cat([features, memory], -1), {"memory": memory}

    def initial_state(self, batch: int) -> Tree:
        return (
            {} if self.memory is None else {"memory": self.memory.weight_hh.new_zeros(batch, self.memory.hidden_size)}
        )

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        """The decision's extras are the scaled action before clipping."""
        require_legal_action(step, self.specs.action)
        features, state = self.remember(self.encoder(self.scale_observation(step.observation)), state)
        choice = self.choice(features, step.action_mask)
        action = choice.sample() if explore else choice.mode
        if self.from_own_draws and self.log_std is not None and not explore:
            action = _clipped_mean(action, choice.stddev)
        return Decision(
            action=self.scale_action.inverse(action), state=state, extras=action, log_probs=log_probs_of(choice)
        )


class DeterministicPolicy(_MLPPolicyBase):
    """A `Policy` with one continuous action for each observation (Lillicrap et al., 2016).

    Exploring adds Ornstein-Uhlenbeck noise in scaled units, which `theta` = 1 makes independent Gaussian noise.
    """

    def __init__(
        self, setup: Setup, hidden: Sequence[int] = (256, 256), *, sigma: float = 0.1, theta: float = 1.0
    ) -> None:
        super().__init__(setup, flat_size(setup.specs.action), hidden)
        self.sigma, self.theta = sigma, theta

    def forward(self, scaled_observation: Tree) -> Tensor:
        """The scaled action."""
        return self.net(self.encoder(scaled_observation)).tanh()

    def initial_state(self, batch: int) -> Tree:
        return {"noise": self.scale_action.low.new_zeros(batch, len(self.scale_action.low))}

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        action = self(self.scale_observation(step.observation))
        if explore:
            noise = ops.ornstein_uhlenbeck_step(
                state["noise"], torch.randn_like(action), theta=self.theta, sigma=self.sigma
            )
            action, state = action + noise, {"noise": noise}
        return Decision(action=self.scale_action.inverse(action), state=state)


class GreedyPolicy(_MLPPolicyBase):
    """A `Policy` that takes the legal discrete action of highest value, or with chance `epsilon` explores.

    `dueling` splits each value into the state's and the action's centred advantage (Wang et al., 2016).
    """

    def __init__(
        self, setup: Setup, hidden: Sequence[int] = (256, 256), *, dueling: bool = False, epsilon: float = 0.05
    ) -> None:
        super().__init__(setup, flat_size(setup.specs.action) + dueling, hidden)
        self.dueling, self.epsilon = dueling, nn.Buffer(torch.tensor(epsilon))

    def forward(self, scaled_observation: Tree) -> Tensor:
        """The value of every action, (..., n)."""
        outputs = self.net(self.encoder(scaled_observation))
        if not self.dueling:
            return outputs
        value, advantages = outputs[..., :1], outputs[..., 1:]
        return value + advantages - advantages.mean(-1, keepdim=True)

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        require_legal_action(step)
        values, legal = self(self.scale_observation(step.observation)), step.action_mask
        action = ops.epsilon_greedy(values, self.epsilon, legal) if explore else ops.best_index(values, legal)
        return Decision(action=self.scale_action.inverse(action), state=state, q_values=values)


def _side_by_side(flat: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """(..., sum of sizes) to (..., K, largest size), padded with zeros."""
    parts = flat.split(list(sizes), -1)
    return torch.stack([nn.functional.pad(part, (0, max(sizes) - part.shape[-1])) for part in parts], -2)
