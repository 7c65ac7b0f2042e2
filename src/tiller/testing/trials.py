"""Training an agent on a tiny problem the way a user would: through `train` and `load_policy`."""

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypedDict, cast, get_args

from tiller.core import AgentConfig, EncoderFactory, Policy, TillerError, team_members
from tiller.runs import load_policy
from tiller.testing.problems import Actions, Problem, random_log
from tiller.testing.teams import Pair
from tiller.training import train

_BRIEF_UPDATES = 12


class Options(TypedDict, total=False):
    """The keywords of every check, as `check_agent` describes them."""

    updates: int | None
    env_steps: int | None
    actions: Sequence[Actions]
    seed: int
    encoder: EncoderFactory | None
    team: bool


class Trained(NamedTuple):
    policy: Policy
    updates: int


@dataclasses.dataclass(frozen=True)
class Experiment:
    """An agent, a kind of action and a budget."""

    config: AgentConfig
    actions: Actions
    updates: int | None
    env_steps: int | None
    seed: int
    encoder: EncoderFactory | None
    team: bool

    def train(self, problem: type[Problem]) -> Trained:
        budget: dict[str, Any] = {}
        if self.updates is not None:
            budget |= {"data": random_log(problem(self.actions)), "updates": self.updates}
        if self.env_steps is not None:
            budget |= {"env_steps": self.env_steps}
        alone = functools.partial(problem, self.actions, online=True)
        return self.train_on(env=functools.partial(Pair, problem, self.actions) if self.team else alone, **budget)

    def train_on(self, **inputs: Any) -> Trained:
        """The policy as it is loaded from a finished run, and how many updates that run made."""
        with tempfile.TemporaryDirectory() as folder:
            run = train(
                self.config,
                held_out=0 if "data" in inputs else None,
                seed=self.seed,
                encoder=self.encoder,
                out=folder,
                checkpoint_every=max(self.updates or 0, self.env_steps or 0),
                eval_episodes=0,
                precision="fp32",  # As a loaded policy computes, so that the two can be compared exactly.
                threads=1,
                progress=False,
                **inputs,
            )
            policy = load_policy(run, agent=type(self.config), encoder=self.encoder)
            return Trained(policy, run.metrics[-1]["updates"])

    def train_briefly(self, problem: type[Problem]) -> tuple[Self, Policy]:
        """Train on as little of the budget as makes some updates, and return that shorter trial with its policy."""
        updates = self.updates and min(self.updates, _BRIEF_UPDATES)
        for divisor in (8, 4, 2, 1):
            brief = dataclasses.replace(
                self, updates=updates, env_steps=self.env_steps and -(-self.env_steps // divisor)
            )
            trained = brief.train(problem)
            if self.env_steps is None or trained.updates > (updates or 0):
                return brief, trained.policy
        raise self.failure(f"made no update in {self.env_steps} environment steps. Let it start learning sooner.")

    def failure(self, message: str) -> AssertionError:
        return AssertionError(f"{type(self.config).__name__}, with {self.actions} actions, {message}")


def trials(
    config: AgentConfig,
    *,
    updates: int | None = None,
    env_steps: int | None = None,
    actions: Sequence[Actions] = ("continuous", "discrete"),
    seed: int = 0,
    encoder: EncoderFactory | None = None,
    team: bool = False,
) -> list[Experiment]:
    """One trial for each kind of action."""
    if updates is None and env_steps is None:
        raise TillerError("Give a budget: updates to train from a log, env_steps to train online, or both.")
    if not actions or not set(actions) <= set(get_args(Actions)):
        raise TillerError(f"actions must be a tuple of 'continuous', 'discrete' or both, got {actions!r}.")
    if team and updates is not None:
        raise TillerError("A team has no logs to learn from. Give env_steps, without updates.")
    return [Experiment(config, kind, updates, env_steps, seed, encoder, team) for kind in actions]


def players(policy: Policy) -> list[Policy]:
    """What plays a problem: the policy, or each member of its team alone."""
    return [cast(Any, policy).member(name) for name in team_members(policy.specs)] or [policy]
