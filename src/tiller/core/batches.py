"""What passes between the loop, an agent and a policy. Per-step scalars have no trailing unit axis."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from optree.dataclasses import dataclass as tree_dataclass
from torch import Tensor

from tiller.core.trees import NAMESPACE, Tree


@tree_dataclass(namespace=NAMESPACE, frozen=True, kw_only=True)
class Step:
    """What a policy is shown, for B environments at once, in the environment's own units."""

    observation: Tree
    reward: Tensor
    """(B,): the reward that came with this observation; 0 at the start of an episode."""
    action_mask: Tensor | None = None
    """(B, n) bool: which discrete actions are legal. None allows them all."""


@tree_dataclass(namespace=NAMESPACE, frozen=True, kw_only=True)
class Decision:
    """A policy's answer: actions in the environment's units, and the state to pass to its next call."""

    action: Tree
    state: Tree


@dataclass(frozen=True, kw_only=True)
class Update:
    """The outcome of one update. Metrics are detached scalar tensors, read only when they are logged."""

    metrics: dict[str, Tensor]


@tree_dataclass(namespace=NAMESPACE, frozen=True, kw_only=True)
class Transitions:
    """B transitions, with raw observations and actions. A value target is `reward + discount * V(next_observation)`."""

    observation: Tree
    action: Tree
    reward: Tensor
    """The discounted sum of the scaled rewards of the steps spanned."""
    next_observation: Tree
    """After a termination whose final observation was not logged, a stand-in that `discount` cancels."""
    discount: Tensor
    """gamma ** steps, or 0 where the episode terminated."""
    terminated: Tensor
    steps: Tensor
    """How many steps are spanned: `n_step`, or fewer near the end of an episode."""
    action_mask: Tensor | None = None
    next_action_mask: Tensor | None = None


@tree_dataclass(namespace=NAMESPACE, frozen=True, kw_only=True)
class Windows:
    """B runs of up to L consecutive steps, shaped (B, L, ...), with raw observations and actions.

    Real steps come first and there is always one. Padding repeats the last of them, and `mask` is False there.
    """

    observation: Tree
    action: Tree
    reward: Tensor
    return_to_go: Tensor
    """The sum of scaled rewards from this step to the end of its episode."""
    timestep: Tensor
    """Counted from 0 at the start of the episode."""
    terminated: Tensor
    mask: Tensor
    action_mask: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class TransitionSampling:
    """Asks for `Transitions` of up to `n_step` steps, drawn evenly from the steps whose outcome is known."""

    batch_size: int
    gamma: float
    n_step: int = 1
    reward_scaler: Callable[[Tensor], Tensor] | None = None
    """Applied to each reward before any are summed."""


@dataclass(frozen=True, kw_only=True)
class WindowSampling:
    """Asks for `Windows`. Each ends at an evenly drawn step, and reaches back as far as its episode allows."""

    batch_size: int
    length: int
    best_fraction: float = 1.0
    """Draw only from this share of the episodes, those with the highest returns."""
    reward_scaler: Callable[[Tensor], Tensor] | None = None
    """Applied to each reward before any are summed."""


Batch: TypeAlias = Transitions | Windows
Sampling: TypeAlias = TransitionSampling | WindowSampling
