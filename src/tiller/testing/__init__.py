"""The conformance suite: checks that any agent, built in or your own, should pass. It needs no test framework."""

from tiller.testing.behaviour import check_learning, check_time_limits
from tiller.testing.repeatability import check_saving, check_seeding
from tiller.testing.suite import check_agent

__all__ = ["check_agent", "check_learning", "check_saving", "check_seeding", "check_time_limits"]
