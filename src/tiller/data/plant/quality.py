"""Whether a plant's log can teach anything: how freely its actions moved, and whether its sensors worked."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from tiller.core.trees import Array
from tiller.data.plant.stretches import run_lengths
from tiller.tasks.task import Task

_LAGS, _MOST_VALUES, _ROWS_A_COEFFICIENT = 4, 4_000_000, 5
_SHORTEST_FROZEN, _TIMES_USUAL, _FAR = 20, 10, 20


@dataclass(frozen=True, kw_only=True)
class Movement:
    """How one action was moved from step to step, in its own unit."""

    typical_move: float
    """The root mean square of its moves."""
    largest_move: float
    past_max_move: int
    """How many moves were larger than the policy may make."""
    free_move: float | None
    """The root mean square of the part that linear feedback does not explain. None if the log is too short to tell."""
    free_share: float | None
    """That part as a share of the typical move. Near 0, only a controller ever moved the action."""


@dataclass(frozen=True, kw_only=True)
class Frozen:
    """The times when a sensor kept exactly one value for far longer than it usually does."""

    times: int
    rows: int
    longest: int
    where: str
    """The start of the longest."""


def movements(task: Task, values: Mapping[str, Array], ages: Array) -> Iterator[tuple[str, Movement]]:
    """Feedback is whatever a linear law on the latest readings and positions explains, as it would any PID's moves."""
    logged = [name for name in task.readings if task.tags[name].column]
    inputs = [(name, lag) for name in logged for lag in range(_LAGS)]
    inputs += [(name, lag) for name in task.actions for lag in range(1, _LAGS)]
    rows = np.flatnonzero(ages >= _LAGS - 1)
    rows = rows[:: len(rows) * len(inputs) // _MOST_VALUES | 1]
    past = np.stack([values[name][rows - lag] for name, lag in inputs], 1)
    past = np.column_stack(
        [(past - past[:1]) / (np.ptp(past, axis=0) + 1e-300 if len(rows) else 1), np.ones(len(rows))]
    )
    for name, tag in task.actions.items():
        moves, limit = np.abs(np.diff(values[name])[ages[1:] > 0]), (tag.max_move or np.inf) * (1 + 1e-9)
        position, move = values[name][rows], values[name][rows] - values[name][rows - 1]
        # A controller that meets a bound or its own move limit is no longer linear, but it is still feedback.
        free = (position > tag.low) & (position < tag.high) & ~np.isclose(np.abs(move), limit)
        unexplained = share = None
        if free.sum() >= _ROWS_A_COEFFICIENT * len(inputs):
            unexplained = _size(move[free] - past[free] @ np.linalg.lstsq(past[free], move[free])[0])
            share = min(unexplained / (_size(move[free]) or np.inf), 1.0)
        yield (
            name,
            Movement(
                typical_move=_size(moves),
                largest_move=float(moves.max(initial=0)),
                past_max_move=int((moves > limit).sum()),
                free_move=unexplained,
                free_share=share,
            ),
        )


def frozen_runs(values: Array, ages: Array) -> tuple[Array, Array]:
    """The first row and the length of each. A coarse sensor often repeats itself, so its own habit sets the bar."""
    first, lengths = run_lengths(ages >= 0, (ages == 0) | (values != np.roll(values, 1)))
    frozen = lengths >= max(_SHORTEST_FROZEN, _TIMES_USUAL * np.quantile(lengths, 0.95, method="lower"))
    return first[frozen], lengths[frozen]


def frozen_sensors(
    task: Task, values: Mapping[str, Array], ages: Array, locate: Callable[[int], str]
) -> Iterator[tuple[str, Frozen]]:
    for name in (*task.measurements, *task.disturbances):
        first, lengths = frozen_runs(values[name], ages)
        if len(first):
            where = locate(int(first[lengths.argmax()]))
            yield name, Frozen(times=len(first), rows=int(lengths.sum()), longest=int(lengths.max()), where=where)


def plausible_range(values: Array) -> tuple[float, float]:
    """A value outside this is more likely a code for "no reading", such as -9999, than a reading."""
    low, high = np.quantile(values[:: len(values) // 100_000 | 1], [0.02, 0.98])
    reach = _FAR * (high - low) or np.inf
    return min(low - reach, -_FAR * abs(low)), max(high + reach, _FAR * abs(high))


def _size(values: Array) -> float:
    return float(np.sqrt(np.square(values).mean())) if len(values) else 0.0
