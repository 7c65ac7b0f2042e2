"""Unbroken runs of rows."""

import numpy as np

from tiller.core.trees import Array


def run_lengths(flags: Array, start: Array) -> tuple[Array, Array]:
    """The first row and the length of each unbroken run of `flags`. A row that is a `start` breaks a run."""
    first = np.flatnonzero(flags & (start | ~np.roll(flags, 1)))
    last = np.flatnonzero(flags & (np.roll(start, -1) | ~np.roll(flags, -1)))
    return first, last - first + 1


def ages_of(kept: Array, start: Array) -> Array:
    """How many kept rows come before each without a break, or -1 for one that is not kept."""
    first, lengths = run_lengths(kept, start)
    ages = np.full(len(kept), -1)
    ages[kept] = np.flatnonzero(kept) - np.repeat(first, lengths)
    return ages
