"""The conformance suite: checks that any agent, built in or your own, should pass. It needs no test framework."""

from tiller.testing.behaviour import check_learning, check_masks, check_time_limits
from tiller.testing.invariance import check_invariance
from tiller.testing.repeatability import check_saving, check_seeding
from tiller.testing.suite import check_agent

__all__ = [
    "check_agent",
    "check_invariance",
    "check_learning",
    "check_masks",
    "check_saving",
    "check_seeding",
    "check_time_limits",
]
