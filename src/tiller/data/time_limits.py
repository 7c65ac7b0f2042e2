"""Terminations that are really time limits."""

from tiller.core.trees import Array
from tiller.data.dataset import Dataset


def ended_by_time_limit(data: Dataset) -> Array:
    """The episodes whose termination looks like a time limit: many of them end at the very longest length."""
    longest = data.lengths == data.lengths.max()
    # Where lengths thin out by themselves, those just short of the longest are at least as common.
    nearly = ~longest & (data.lengths >= data.lengths.max() - 3)
    return data.terminated & longest & (longest.sum() >= max(5, 3 * nearly.sum()))
