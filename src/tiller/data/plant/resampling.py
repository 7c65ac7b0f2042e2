"""From records at any times to rows one period apart. A row holds only what was known at its time."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.episodes import ReadContext
from tiller.data.plant.records import Series
from tiller.data.plant.stretches import run_lengths
from tiller.data.plant.timeline import Timeline
from tiller.data.plant.values import BAD
from tiller.tasks.task import MOST_CARRIED

CAUSES = ("", "missing row", "empty cell", "bad cell", "outside the valid range")
_MISSING_ROW, _EMPTY_CELL, _BAD_CELL, _OUT_OF_RANGE = range(1, 5)
_TICKS = 1_000_000  # Times are whole microseconds, so that a record exactly on a step is never taken to follow it.


@dataclass(kw_only=True)
class Grid:
    """Rows one `period` apart, but for the gaps before those that `start` a segment."""

    period: float
    start: Array
    runs: Array
    seconds: Array
    source_rows: Array
    """The row of the table that each is nearest to, of those at or before its time."""
    values: dict[str, Array] = field(default_factory=dict)
    """NaN where no value is known."""
    mended: Array
    lost: Array
    """For each row, why a value was carried over, and why one is unknown, as places in `CAUSES`."""
    faults: Counter[str] = field(default_factory=Counter)
    """For each name, how many of its values were carried over or are unknown."""
    bad_rows: dict[str, Array] = field(default_factory=dict)
    """For each name, the rows whose own cell was empty, bad or outside the valid range."""
    repeated: int = 0
    """How many records had the time of another."""


class _Order(NamedTuple):
    """The records of a series, in time."""

    places: Array
    rows: Array
    runs: Array
    ticks: Array


def resample(
    series: dict[str, Series],
    timeline: Timeline,
    context: ReadContext,
    *,
    period: float | None,
    valid: Mapping[str, tuple[float, float]],
    paced_by: Collection[str],
    settings: Collection[str],
    is_long: bool,
) -> Grid:
    """Empties `series` as it goes. The period defaults to the spacing of the fastest of the names `paced_by`.

    `settings` are the names that stay as they were set, and so may be recorded only when they change.
    """
    orders = _in_time(series, timeline, context)
    spacings = {name: _spacing(orders[name], each.values) for name, each in series.items()}
    if not (usual := min(filter(None, (spacings[name] for name in paced_by)), default=0)):
        raise TillerError(
            f"{context.source} has no two readings at different times. If the date and the time of day are in two"
            ' columns, name both, as in time = ["Date", "Time"].'
        )
    if period is not None and period * _TICKS < 0.9 * usual:
        raise TillerError(
            f"The period is {period:g} s, but {context.source} has readings only every {usual / _TICKS:g} s. The log"
            " cannot show what shorter steps do, so use that period or a longer one."
        )
    step = usual if period is None else period * _TICKS
    grid, ticks = _make_grid(list({id(order): order for order in orders.values()}.values()), step)
    latest, repeats = dict[int, Array](), dict[int, int]()
    for name in list(series):
        order = orders[name]
        if id(order) not in latest:
            latest[id(order)] = np.searchsorted(order.ticks, ticks, "right") - 1
            repeats[id(order)] = int(np.count_nonzero(np.diff(order.ticks) == 0))
        values = series.pop(name).values[order.places]
        if repeats[id(order)]:
            _merge_repeats(values, order, name, timeline, context)
        lasts = 1.5 * spacings[name] if spacings[name] > 1.5 * step else step
        # A column that is filled at every step is not recorded on change, even if some files lack it.
        is_sparse = lasts > step or is_long or not spacings[name]
        if name in settings and is_sparse and _is_recorded_on_change(values, len(ticks)):
            lasts, longest = np.inf, np.diff(order.ticks[~np.isnan(values)], append=ticks[-1]).max() / _TICKS
            context.notes.append(
                f"'{name}' is recorded only when it changes, so each value is held until the next, for up to"
                f" {longest:,.0f} s. If the tag was out of service for a time, leave that time out of the log."
            )
        elif lasts > step:
            every = spacings[name] / _TICKS
            context.notes.append(f"'{name}' is recorded every {every:g} s, so each value is held until the next.")
        _fill(grid, name, values, order, latest[id(order)], ticks, lasts, step, valid.get(name, (-np.inf, np.inf)))
    grid.repeated = sum(repeats.values())
    return grid


def _in_time(series: Mapping[str, Series], timeline: Timeline, context: ReadContext) -> dict[str, _Order]:
    """Runs are laid end to end on one axis, so that one search serves them all. Equal rows share an order."""
    keys = {name: None if each.rows is None else each.rows.tobytes() for name, each in series.items()}
    rows = {keys[name]: each.rows for name, each in series.items()}
    timed = dict(zip(rows, timeline.of_each(list(rows.values()), context.notes), strict=True))
    count = 1 + max(int(runs.max(initial=0)) for _, runs, _ in timed.values())
    earliest, latest = np.full(count, np.inf), np.full(count, -np.inf)
    for _, runs, seconds in timed.values():
        np.minimum.at(earliest, runs, seconds)
        np.maximum.at(latest, runs, seconds)
    lengths = np.where(latest >= earliest, np.ceil(latest - earliest), 0).astype(np.int64) + 1
    offsets, orders = (np.cumsum(lengths) - lengths) * _TICKS, {}
    for key, (places, runs, seconds) in timed.items():
        ticks = offsets[runs] + np.round((seconds - earliest[runs]) * _TICKS).astype(np.int64)
        places = places[by_time := np.argsort(ticks, kind="stable")]
        own = rows[key]
        orders[key] = _Order(places, places if own is None else own[places], runs[by_time], ticks[by_time])
    for name, key in keys.items():
        if not len(orders[key].ticks):
            raise TillerError(f"In {context.source}, no reading of '{name}' has a time.")
    return {name: orders[key] for name, key in keys.items()}


def _spacing(order: _Order, values: Array) -> float:
    """The usual time between records, rounded if the clock wavers. It is 0 if there are no two."""
    recorded = ~np.isnan(values)[order.places]
    steps = np.diff(order.ticks[recorded])
    if not len(steps := steps[(steps > 0) & (np.diff(order.runs[recorded]) == 0)]):
        return 0
    usual = float(np.quantile(sample := steps[:: len(steps) // 100_000 | 1], 0.5, method="lower"))
    near = sample[np.abs(sample - usual) < 0.25 * usual]
    return usual if 2 * np.count_nonzero(sample == usual) > len(sample) else float(f"{near.mean():.2g}")


def _make_grid(orders: list[_Order], step: float) -> tuple[Grid, Array]:
    """Each segment of the log gets steps of its own, which start at its first record."""
    ticks, runs, rows = (np.concatenate([getattr(each, part) for each in orders]) for part in ("ticks", "runs", "rows"))
    if len(orders) > 1:
        ticks, runs, rows = (each[np.argsort(ticks, kind="stable")] for each in (ticks, runs, rows))
    firsts = np.flatnonzero(np.append(True, (np.diff(ticks) > (MOST_CARRIED + 1.5) * step) | (np.diff(runs) != 0)))
    sizes = np.diff(firsts, append=len(ticks))
    since = ticks - np.repeat(ticks[firsts], sizes)
    delay, wavers = _step_delays(since, firsts, step)
    spans = since[firsts + sizes - 1] / step
    counts = (
        np.where(wavers, np.round(spans - delay / step + 0.01).clip(0), np.floor(spans + 1e-9)).astype(np.int64) + 1
    )
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    times = np.repeat(ticks[firsts] + delay.astype(np.int64) * wavers, counts) + np.round(within * step).astype(
        np.int64
    )
    times = np.minimum(times, np.repeat(np.append(ticks[firsts[1:]] - 1, times[-1]), counts))
    grid = Grid(
        period=step / _TICKS,
        start=within == 0,
        runs=np.repeat(runs[firsts], counts),
        seconds=times / _TICKS,
        source_rows=rows[np.searchsorted(ticks, times, "right") - 1],
        mended=np.zeros(len(times), np.int8),
        lost=np.zeros(len(times), np.int8),
    )
    return grid, times


def _step_delays(since: Array, firsts: Array, step: float) -> tuple[Array, Array]:
    """For each segment, how late its steps must be to follow their records, and whether its clock keeps the period.

    A clock that wavers about the period would otherwise put every other record just after its step, and so a step
    late. A few records that are far off their time do not count.
    """
    sizes, lateness = np.diff(firsts, append=len(since)), since - np.round(np.round(since / step) * step)
    most, least = np.maximum.reduceat(lateness, firsts), np.minimum.reduceat(lateness, firsts)
    if (wavers := most - least < step / 2).all():
        return most, wavers
    usual = np.round(np.angle(np.add.reduceat(np.exp(2j * np.pi * lateness / step), firsts)) * step / (2 * np.pi))
    off = (lateness - np.repeat(usual, sizes) + step / 2) % step - step / 2
    on_time = np.abs(off) < step / 4
    latest = (usual + np.maximum.reduceat(np.where(on_time, off, -step), firsts)) % step
    return np.where(wavers, most, latest), wavers | (np.add.reduceat(on_time, firsts, dtype=int) >= 0.98 * sizes)


def _merge_repeats(values: Array, order: _Order, name: str, timeline: Timeline, context: ReadContext) -> None:
    """Records of one moment become one. If they differ, there is no telling which is right, so it is a bad one."""
    firsts = np.flatnonzero(np.diff(order.ticks, prepend=-1))
    least, greatest = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
    if (differ := least < greatest).sum() > max(0.1 * len(firsts), 1):
        raise TillerError(
            f"{context.source} has different values of '{name}' for the same time, at {differ.sum():,} times, first"
            f" {timeline.describe(order.rows[firsts[differ.argmax()]])}. If the clock is too coarse, export it with"
            ' seconds. If it lacks the time of day, name both columns, as in time = ["Date", "Time"]. If the files are'
            " of different plants or tests, add --columns.separate-files."
        )
    values[:] = np.repeat(np.where(differ, BAD, least), np.diff(firsts, append=len(values)))


def _is_recorded_on_change(values: Array, steps: int) -> bool:
    recorded = values[np.isfinite(values)]
    return len(recorded) < 0.95 * steps and int(np.count_nonzero(np.diff(recorded) == 0)) <= 0.02 * len(recorded) + 1


def _fill(
    grid: Grid,
    name: str,
    values: Array,
    order: _Order,
    latest: Array,
    ticks: Array,
    lasts: float,
    step: float,
    valid: tuple[float, float],
) -> None:
    """Hold each good value for as long as it `lasts`, or until a bad one follows. Then carry it a little further."""
    good, numbers = np.isfinite(values) & (values >= valid[0]) & (values <= valid[1]), np.arange(len(values))
    used = np.maximum.accumulate(np.where(good, numbers, -1))[latest]
    heard = np.maximum.accumulate(np.where(np.isnan(values), -1, numbers))[latest]
    known = (latest >= 0) & (used >= 0) & (order.runs[used] == grid.runs)
    stale = ~known | (heard != used) | (ticks - order.ticks[used] >= lasts)
    grid.values[name] = filled = values[used]
    if not len(rows := np.flatnonzero(stale)):
        return
    first, lengths = run_lengths(stale, grid.start)
    carried = np.repeat((lengths <= MOST_CARRIED) & ~grid.start[first], lengths)
    has_row = (latest[rows] >= 0) & (ticks[rows] - order.ticks[latest[rows]] < step)
    cause = np.where(has_row, _EMPTY_CELL, _MISSING_ROW)
    failed = (latest[rows] >= 0) & (heard[rows] != used[rows])
    cause = np.where(failed, np.where(values[heard[rows]] == BAD, _BAD_CELL, _OUT_OF_RANGE), cause)
    for causes, chosen in ((grid.mended, carried), (grid.lost, ~carried)):
        causes[rows[chosen]] = np.maximum(causes[rows[chosen]], cause[chosen])
    filled[rows[~carried]] = np.nan
    grid.faults[name], grid.bad_rows[name] = len(rows), rows[cause != _MISSING_ROW]
