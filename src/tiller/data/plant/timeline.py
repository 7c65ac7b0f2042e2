"""When each record was made: one time for each row, in whatever order and zone the file has them."""

from dataclasses import dataclass

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.episodes import ReadContext
from tiller.data.io.table.clock_changes import as_date, steady_times
from tiller.data.plant.records import Records
from tiller.tasks.task import seconds_in

_DAY, _EPOCH_SECONDS, _EPOCH_MILLISECONDS = 86400, 1e8, 1e11


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """The times of a table's rows, as written. NaN is a row with no time."""

    seconds: Array
    files: Array
    runs: Array | None = None
    """Where the log says so itself, the run that each row belongs to. Each run has a clock of its own."""
    is_local: bool = False
    has_dates: bool = False
    has_no_days: bool = False
    zone: str | None = None

    def of(self, rows: Array | None, notes: list[str]) -> tuple[Array, Array, Array]:
        """For those of `rows` that have a time: their places among `rows`, their runs, and their steady times."""
        chosen = slice(None) if rows is None else rows
        places = np.flatnonzero(~np.isnan(self.seconds[chosen]))
        seconds, files = self.seconds[chosen][places], self.files[chosen][places]
        runs = np.zeros(len(places), np.int32) if self.runs is None else self.runs[chosen][places]
        if self.is_local:
            seconds = steady_times(seconds, runs, self.zone, notes)
        elif self.has_no_days:
            steps = np.diff(seconds, prepend=seconds[:1])
            seconds = seconds - _DAY * np.cumsum(np.where(np.abs(steps) > _DAY / 2, np.sign(steps), 0))
        elif self.runs is None and not self.has_dates and len(seconds) and seconds.max() < _EPOCH_SECONDS:
            runs = _restarts(seconds, files)
        return places, runs, seconds

    def describe(self, row: int) -> str:
        return str(as_date(self.seconds[row])) if self.has_dates else f"{self.seconds[row]:,.10g} s"


def read_timeline(records: Records, context: ReadContext, zone: str | None, runs: Array | None) -> Timeline:
    clock, places = records.clock, records.places
    files = np.repeat(np.arange(len(places.starts), dtype=np.int32), np.diff([*places.starts, records.rows]))
    seconds, *others = sorted(clock.readings(), key=_span)
    if np.isnan(seconds).all():
        raise TillerError(f"{context.source} has no row with a time. Check the task's `time`.")
    if others and any(np.ptp(np.nan_to_num(other - seconds, nan=np.nanmax(other - seconds))) for other in others):
        # Read the wrong way round, each day lies a month from the next.
        if _span(others[0]) < 5 * _span(seconds):
            raise clock.refuse_open_date("the task's `dates`:")
        context.notes.append(
            f"{clock.open_date}. Such dates are read so that the days follow one another, from"
            f" {as_date(np.nanmin(seconds)):%d %B %Y}. If that is wrong, set `dates` in the task."
        )
    if not clock.has_dates and not clock.has_no_days:
        scale = seconds_in(records.time_unit or "") or (0.001 if np.nanmin(seconds) > _EPOCH_MILLISECONDS else 1)
        if scale != 1:
            seconds = seconds * scale
            context.notes.append(f"The log's times are taken to count in units of {scale:g} seconds.")
    if _span(seconds) > 200 * 365 * _DAY:
        raise TillerError(f"The times in {context.source} span over 200 years. They must be dates or seconds.")
    if runs is None and context.columns.separate_files:
        runs = files
    kinds = {name: getattr(clock, name) for name in ("is_local", "has_dates", "has_no_days")}
    return Timeline(seconds=seconds, files=files, runs=runs, zone=zone, **kinds)


def _span(seconds: Array) -> float:
    return float(np.fmax.reduce(seconds) - np.fmin.reduce(seconds))


def _restarts(seconds: Array, files: Array) -> Array:
    """A stopwatch starts again for each test: in a file that overlaps another, or by going back to its start."""
    steps, new_file = np.diff(seconds), np.diff(files) != 0
    back = (steps < 0) & ~new_file
    begins = np.zeros(len(seconds), bool)
    if back.any() and back.mean() < 0.25 and (seconds[1:][back] <= seconds.min() + np.median(np.abs(steps))).all():
        begins[1:] = back
    starts = np.append(0, np.flatnonzero(new_file) + 1)
    earliest, latest = np.minimum.reduceat(seconds, starts), np.maximum.reduceat(seconds, starts)
    order = np.argsort(earliest)
    if (earliest[order][1:] < latest[order][:-1]).any():
        begins[starts[1:]] = True
    return np.cumsum(begins, dtype=np.int32)
