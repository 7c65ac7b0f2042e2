"""Summaries of logged data, from which agents take their scaling and their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from tiller.core.errors import TillerError

_CHUNK_VALUES = 2**19  # Sums run in float64, and a float64 copy of a whole log would be twice the log.


@dataclass(frozen=True, kw_only=True)
class Moments:
    """The mean, population deviation and range of each element of a quantity."""

    mean: npt.NDArray[np.float64]
    std: npt.NDArray[np.float64]
    min: npt.NDArray[np.float64]
    max: npt.NDArray[np.float64]

    @classmethod
    def of(cls, values: npt.ArrayLike, mask: npt.ArrayLike | None = None) -> Self:
        """Summarise `values` (N, ...) over its first axis, or over the leading axes that `mask` covers and keeps."""
        rows: npt.NDArray[Any] = np.asarray(values)
        if mask is not None:
            keep = np.asarray(mask, dtype=bool)
            if keep.shape != rows.shape[: keep.ndim]:
                raise TillerError(f"A mask of shape {keep.shape} does not fit values of shape {rows.shape}.")
            rows = rows[keep]
        if not len(rows):
            raise TillerError("There are no values to take statistics of.")
        mean = np.asarray(rows.mean(axis=0, dtype=np.float64))
        count = max(_CHUNK_VALUES // max(mean.size, 1), 1)
        squares = sum(np.square(rows[at : at + count] - mean).sum(0) for at in range(0, len(rows), count))
        low, high = np.asarray(rows.min(axis=0), np.float64), np.asarray(rows.max(axis=0), np.float64)
        return cls(mean=mean, std=np.asarray(np.sqrt(squares / len(rows))), min=low, max=high)


@dataclass(frozen=True, kw_only=True)
class Statistics:
    """What an agent may know of the logs before it trains."""

    observations: Mapping[str, Moments]
    """By dotted path, for every continuous leaf that is not an image."""
    rewards: Moments
    returns: Moments
    """Of the undiscounted return of each episode."""
    longest_episode: int
    terminates: bool = True
    """Whether an episode may terminate. If none does, a constant added to every reward leaves the task as it is."""
    termination_rate: float = 0.0
    """The share of the steps at which the task ended."""
    shifted_returns: Moments | None = None
    """Of each episode's return once the highest reward is taken from every step."""
