"""The value of a policy, judged from logs alone."""

from tiller.estimating._estimate import estimate
from tiller.estimating.results import Estimate, Interval, Judgement

__all__ = ["Estimate", "Interval", "Judgement", "estimate"]
