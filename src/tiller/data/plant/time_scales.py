"""How slow a plant is, from a linear fit to its log. This only sets the defaults of `history` and `episode`."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tiller.core.trees import Array
from tiller.tasks.task import Task

FEWEST_HISTORY, MOST_HISTORY = 3, 32
# Older steps are averaged in ever wider bins, so that a few coefficients reach far back.
_LAGS = (0, 1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26, 34, 44, 58, 76, 100, 128)
_MOST_VALUES, _MOST_COEFFICIENTS, _ROWS_A_COEFFICIENT, _RIDGE = 8_000_000, 1000, 5, 1e-6


class TimeScales(NamedTuple):
    """In steps, for the slowest action."""

    dead_time: float
    settling_time: float

    @property
    def history(self) -> int:
        """Enough to hold the actions that have not yet shown, and a trend after them."""
        return min(max(math.ceil(1.5 * self.dead_time) + 2, FEWEST_HISTORY), MOST_HISTORY)

    @property
    def episode(self) -> int:
        return min(max(10 * math.ceil(0.4 * self.settling_time), 50), 1000)


def measure_time_scales(task: Task, values: Mapping[str, Array], ages: Array) -> TimeScales | None:
    """Fit each measurement's next change to the past (an ARX model), then step each action in that fit.

    `ages` count the usable rows that come before each row without a break, and are -1 in an unusable one. There is no
    answer if the log is too short, or if its actions never move.
    """
    names = [*task.measurements, *task.actions, *task.disturbances]
    lags = [lag for at, lag in enumerate(_LAGS) if at * len(names) <= _MOST_COEFFICIENTS]
    usable = np.count_nonzero(ages > 0)
    while lags and np.count_nonzero(ages >= lags[-1]) < max(_ROWS_A_COEFFICIENT * len(lags) * len(names), usable / 2):
        lags.pop()
    if len(lags) < 3:
        return None
    reached = np.flatnonzero(ages >= lags[-1])
    reached = reached[:: len(reached) * len(lags) * len(names) // _MOST_VALUES | 1]
    spreads = np.array([values[name][reached].std() for name in names])
    pasts, outputs = [], len(task.measurements)
    for name, spread in zip(names, spreads, strict=True):
        sums = np.cumsum(np.append(0, np.nan_to_num(values[name] - values[name][reached].mean())))
        bins = itertools.pairwise(lags)
        pasts += [(sums[reached - near] - sums[reached - far]) / (far - near) / (spread or 1) for near, far in bins]
    past = np.stack(pasts, 1)
    changes = np.stack([values[name][reached] - values[name][reached - 1] for name in task.measurements], 1)
    past, changes = past - past.mean(0), (changes - changes.mean(0)) / np.where(spreads, spreads, 1)[:outputs]
    fit = np.linalg.solve(past.T @ past + _RIDGE * len(past) * np.eye(past.shape[1]), past.T @ changes)
    widths = np.diff(lags)
    weights = np.repeat(fit.reshape(len(names), -1, outputs) / widths[:, None], widths, 1)

    moved = [at for at in range(outputs, outputs + len(task.actions)) if spreads[at]]
    found = [_read_off(_step_response(weights, action, outputs, 3 * lags[-1])) for action in moved]
    return TimeScales(*np.max(found, 0).tolist()) if found else None


def _step_response(weights: Array, action: int, outputs: int, steps: int) -> Array:
    """Of the measurement that the action moves most. `weights` are (inputs, lags, outputs)."""
    past, responses = np.zeros(weights.shape[:2]), np.zeros((steps + 1, outputs))
    for time in range(steps):
        past = np.roll(past, 1, 1)
        past[:, 0], past[action, 0], past[:outputs, 0] = 0, 1, responses[time]
        responses[time + 1] = (responses[time] + np.tensordot(past, weights)).clip(-1e6, 1e6)
    return np.abs(responses[:, np.abs(responses).max(0).argmax()])


def _read_off(response: Array) -> tuple[float, float]:
    """The dead time is where the line through 10% and 30% of the rise starts. A lag settles in three time constants."""
    risen = np.maximum.accumulate(response) + 1e-12 * np.arange(len(response))
    early, later, most = np.interp(np.array([0.1, 0.3, 0.63]) * risen[-1], risen, np.arange(len(risen)))
    dead_time = max(early - (later - early) / 2, 0)
    return dead_time, dead_time + 3 * (most - dead_time)
