"""90% intervals, from errors that were each measured on a few replicates."""

import math
from typing import NamedTuple, Self

import numpy as np

from tiller.core.trees import Array
from tiller.estimating.results import Interval

_NORMAL = 1.644854


class ValueWithMargin(NamedTuple):
    value: float
    margin: float
    """Half the width of the 90% interval."""

    @classmethod
    def of(cls, members: Array, jackknifed: Array) -> Self:
        """From each refitted member's value, if there are several, and their mean without each group of episodes."""
        groups = len(jackknifed)
        margin = student(groups - 1) * math.sqrt((groups - 1) * jackknifed.var())
        if (count := np.size(members)) > 1:
            # Members differ as fits to other logs would, so averaging them does not shrink that error.
            margin = math.hypot(margin, student(count - 1) * members.std(ddof=1) * math.sqrt(1 + 1 / count))
        return cls(float(np.mean(members)), float(margin))

    def minus(self, other: "ValueWithMargin") -> "ValueWithMargin":
        return ValueWithMargin(self.value - other.value, math.hypot(self.margin, other.margin))

    @property
    def sign(self) -> int:
        """1 or -1, or 0 if the interval holds zero."""
        return 0 if abs(self.value) <= self.margin else 1 if self.value > 0 else -1

    @property
    def interval(self) -> Interval:
        return Interval(value=self.value, low=self.value - self.margin, high=self.value + self.margin)


def student(freedom: int) -> float:
    """The 95th percentile of Student's t, by the Cornish-Fisher series. Within 0.01 from 3 degrees of freedom up."""
    z = _NORMAL
    terms = (z, (z**3 + z) / 4, (5 * z**5 + 16 * z**3 + 3 * z) / 96, (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384)
    return sum(term / freedom**power for power, term in enumerate(terms))
