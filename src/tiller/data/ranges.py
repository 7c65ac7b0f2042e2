"""The range of each element of a quantity, by name."""

import math
from typing import Any

import numpy as np

from tiller.core.specs import Box, Leaf, Spec, spec_leaves
from tiller.core.trees import Array, Tree, lookup

_RARE, _FAR, _MOST_VALUES, _MOST_ELEMENTS = 0.001, 0.5, 1_000_000, 10_000


def extremes(values: Array) -> tuple[Array, Array]:
    """The least and the greatest of `values` (N, ...) over its first axis."""
    flat = values.reshape(len(values), -1)
    # NumPy pays for each row of such a reduction, so narrow rows are laid side by side first.
    fold = min(max(1024 // flat.shape[1], 1), len(flat))
    whole = len(flat) // fold * fold
    wide = flat[:whole].reshape(whole // fold, -1)
    candidates = np.concatenate([wide.min(0).reshape(fold, -1), wide.max(0).reshape(fold, -1), flat[whole:]])
    return candidates.min(0).reshape(values.shape[1:]), candidates.max(0).reshape(values.shape[1:])


def covered_ranges(observations: Tree, spec: Spec) -> dict[str, dict[str, Any]]:
    """The `low` and `high` of each element of each continuous leaf. Rare, far spikes do not count."""
    ranges = {}
    for path, leaf in spec_leaves(spec).items():
        if isinstance(leaf, Box) and not leaf.is_image and 0 < (size := math.prod(leaf.shape)) <= _MOST_ELEMENTS:
            values = lookup(observations, path)
            some = np.asarray(values[:: len(values) * size // _MOST_VALUES | 1], float).reshape(-1, size)
            low, high = np.quantile(some, [_RARE, 1 - _RARE], axis=0, method="nearest")
            is_spike = (some < low - _FAR * (high - low)) | (some > high + _FAR * (high - low))
            low, high = extremes(np.where(is_spike, low, some))
            ranges[path] = {"low": low.tolist(), "high": high.tolist()}
    return ranges


def element_names(name: str, spec: Leaf) -> list[str]:
    """What to call each element, in flat order: its column's name, or else `name` with an index."""
    size = math.prod(getattr(spec, "shape", ()))
    return list(getattr(spec, "names", ())) or ([name] if size == 1 else [f"{name}[{at}]" for at in range(size)])
