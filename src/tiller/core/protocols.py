"""The two protocols that the loop speaks, and what an agent is built from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from torch import Tensor, nn

from tiller.core.batch_requests import Sampling
from tiller.core.batches import Decision, Step, Update
from tiller.core.specs import Spec, Specs
from tiller.core.statistics import Statistics
from tiller.core.trees import Tree

EncoderFactory: TypeAlias = Callable[[Spec], nn.Module]
"""Given the spec of a scaled observation, makes a module that maps a batch of them to features (B, F)."""


class Policy(Protocol):
    """An `nn.Module` that turns raw observations into actions in the environment's units.

    What it remembers of an episode is in the state that goes in and comes out, never in the module.
    """

    specs: Specs

    def initial_state(self, batch: int) -> Tree:
        """The state at the start of `batch` episodes: a tree of tensors with that leading axis, possibly empty."""

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        """Choose the best action, or with `explore` a sampled one."""


class Agent(Protocol):
    """A learning algorithm. It sees batches only, never an environment or a store."""

    @property
    def policy(self) -> Policy:
        """The policy being trained."""

    @property
    def sampling(self) -> Sampling:
        """The batches that `update` wants."""

    def update(self, batch: Any) -> Update:
        """Learn from one batch of the kind that `sampling` asks for."""

    def state_dict(self) -> Mapping[str, Tensor]:
        """All that training needs to carry on, by name."""

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """The inverse of `state_dict`."""


@dataclass(frozen=True, kw_only=True)
class Setup:
    """What a run tells an agent. Only `specs` and `encoder` may decide the shapes of its tensors."""

    specs: Specs
    updates: int = 0
    """The offline budget, for schedules."""
    env_steps: int = 0
    """The online budget, which is spent after the offline one."""
    statistics: Statistics | None = None
    """None without logs, and when the agent is rebuilt to be loaded: keep what you take from here in buffers."""
    encoder: EncoderFactory | None = None


class AgentConfig(Protocol):
    """A frozen dataclass of settings that builds an agent."""

    def build(self, setup: Setup) -> Agent:
        """A freshly initialised agent."""
