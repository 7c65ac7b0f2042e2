"""The one measure of value, which logged episodes and imagined ones share."""

import functools
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tiller.core import TillerError
from tiller.core.trees import Array
from tiller.data.dataset import Dataset
from tiller.data.time_limits import at_fixed_length
from tiller.estimating.confidence import ValueWithMargin

_MOST_GROUPS, _LONGEST_DEFAULT = 100, 10_000


@dataclass(frozen=True)
class Discounting:
    """A value is the expected sum of gamma ** t * reward over the first `horizon` steps, in the logs' units."""

    gamma: float
    horizon: int

    @classmethod
    def of(cls, data: Dataset, gamma: float, horizon: int | None) -> Self:
        """By default, as far as the logs follow most running episodes, or as far as the discount reaches."""
        if horizon and at_fixed_length(data.lengths, data.terminated).any():
            horizon = min(horizon, int(data.lengths.max()))  # The task is over by then, so no later step pays.
        if data.lengths.max() == 1 and data.terminated.all():
            horizon = 1  # Every episode is one decision, and a model must not imagine a second.
        table = ReturnTable.of_logs(data, int(data.lengths.max()) + 1)
        running, ended = table.running.sum(0), table.ended.sum(0)
        survivors = (running - ended)[:-1]
        followed = np.cumprod(np.where(survivors > 0, running[1:] / survivors.clip(1), 1))
        if horizon is None:
            reach = round(10 / (1 - gamma)) if gamma < 1 else len(followed)
            limit = int(np.argmax(followed < 0.5)) + 1 if followed[-1] < 0.5 else math.inf
            return cls(gamma, int(min(reach, limit, max(_LONGEST_DEFAULT, len(followed)))))
        if followed[-1] == 0 and horizon > len(followed):
            raise TillerError(
                f"The logs follow no episode past {len(followed):,} steps, so their own value over {horizon:,} is"
                f" unknown. Use a --horizon of at most {len(followed)}."
            )
        return cls(gamma, horizon)

    @functools.cached_property
    def weights(self) -> Array:
        return self.gamma ** np.arange(self.horizon, dtype=np.float64)


@dataclass(frozen=True)
class ReturnTable:
    """For each group of episodes and each step, (..., groups, horizon): the sum of the rewards, how many episodes took
    the step, and how many it terminated."""

    rewards: Array
    running: Array
    ended: Array

    @classmethod
    def of_logs(cls, data: Dataset, horizon: int) -> Self:
        time = np.arange(data.steps) - np.repeat(data.starts, data.lengths)
        groups, kept = min(data.episodes, _MOST_GROUPS), time < horizon
        # Shuffled, since logs often take their policies or their sites in turn.
        group = np.random.default_rng(0).permutation(data.episodes) % groups
        cell = (np.repeat(group, data.lengths) * horizon + time)[kept]
        ended = np.zeros(data.steps)
        ended[data.starts + data.lengths - 1] = data.terminated & ~at_fixed_length(data.lengths, data.terminated)
        columns = (data.rewards[kept], None, ended[kept])
        return cls(*(np.bincount(cell, column, groups * horizon).reshape(groups, horizon) for column in columns))

    def value(self, weights: Array) -> ValueWithMargin:
        """The weighted sum of expected rewards. Sampling is measured by leaving out each group in turn."""
        parts = (self.rewards, self.running, self.ended)
        whole = _expected_rewards(*(part.sum(-2) for part in parts)) @ weights
        without = _expected_rewards(*(part.sum(-2, keepdims=True) - part for part in parts)) @ weights
        return ValueWithMargin.of(whole, without.reshape(-1, without.shape[-1]).mean(0))


def _expected_rewards(rewards: Array, running: Array, ended: Array) -> Array:
    """A terminated episode earns nothing more. One cut short goes on as the others did (Kaplan and Meier, 1958)."""
    count = running.clip(1)
    survival = np.cumprod(1 - ended / count, -1)
    return rewards / count * np.concatenate([np.ones_like(survival[..., :1]), survival[..., :-1]], -1)
