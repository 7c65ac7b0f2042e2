"""Drawing rows in proportion to a weight."""

import numpy as np

from tiller.core.trees import Array

_FAN = 32  # A wide tree has few levels, and each level costs a round of NumPy calls.


class SumTree:
    """Weights for `size` rows, all 0 at first, that can be changed and drawn from in logarithmic time."""

    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        while not self._levels or size > 1:
            size = -(-size // _FAN)
            self._levels.append(np.zeros((size, _FAN)))

    def __getitem__(self, rows: Array) -> Array:
        return self._levels[0].flat[rows]

    def __setitem__(self, rows: Array, weights: Array | float) -> None:
        for level in self._levels:
            level.flat[rows] = weights
            rows = rows // _FAN
            weights = level[rows].sum(1)  # Summed afresh, so that rounding never builds up.

    def draw(self, count: int, random: np.random.Generator) -> Array:
        """`count` rows, with replacement. A row of weight 0 is never drawn."""
        rows = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            totals = level[rows].cumsum(1)
            rows = rows * _FAN + (totals < (1 - random.random((count, 1))) * totals[:, -1:]).sum(1)
        return rows
