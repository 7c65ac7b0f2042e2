"""What `estimate` returns."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Verdict: TypeAlias = Literal["better", "worse", "cannot tell"]


@dataclass(frozen=True, kw_only=True)
class Interval:
    """A value, and the ends of its 90% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, kw_only=True)
class Judgement(Interval):
    """One policy's discounted value from the logs' start states."""

    run: str
    """The path as it was given, or "policy N" for the N-th argument."""
    verdict: Verdict
    """How the policy compares with the behaviour that was logged."""
    rollouts: Interval
    fitted_q: Interval | None
    """None for a policy with memory."""
    outside_support: float
    """The discounted share of its imagined steps that are unlike any in the logs."""
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Estimate(Judgement):
    """The judgement of the policy with the highest value, with the logs' own value and the ranking of all policies."""

    behaviour_value: float
    behaviour_low: float
    behaviour_high: float
    gamma: float
    horizon: int
    ranking: list[Judgement]
    """Highest value first."""
