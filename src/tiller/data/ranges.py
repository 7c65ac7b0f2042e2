"""The range of each element of a quantity, by name."""

import math

import numpy as np

from tiller.core.specs import Leaf
from tiller.core.trees import Array


def extremes(values: Array) -> tuple[Array, Array]:
    """The least and the greatest of `values` (N, ...) over its first axis."""
    flat = values.reshape(len(values), -1)
    # NumPy pays for each row of such a reduction, so narrow rows are laid side by side first.
    fold = min(max(1024 // flat.shape[1], 1), len(flat))
    whole = len(flat) // fold * fold
    wide = flat[:whole].reshape(whole // fold, -1)
    candidates = np.concatenate([wide.min(0).reshape(fold, -1), wide.max(0).reshape(fold, -1), flat[whole:]])
    return candidates.min(0).reshape(values.shape[1:]), candidates.max(0).reshape(values.shape[1:])


def element_names(name: str, spec: Leaf) -> list[str]:
    """What to call each element, in flat order: its column's name, or else `name` with an index."""
    size = math.prod(getattr(spec, "shape", ()))
    return list(getattr(spec, "names", ())) or ([name] if size == 1 else [f"{name}[{at}]" for at in range(size)])
