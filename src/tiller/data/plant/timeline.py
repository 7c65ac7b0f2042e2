"""When each record was made: one time for each row, in whatever order and zone the file has them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.episodes import ReadContext
from tiller.data.io.table.clock_changes import as_date, steady_times
from tiller.data.plant.records import Records
from tiller.tasks.task import seconds_in

_DAY, _EPOCH_SECONDS = 86400, 1e8
_EPOCH_UNITS = {1e17: 1e-9, 1e14: 1e-6, 1e11: 1e-3}
"""Numbers above each size count from 1970, in this fraction of a second."""
_SPREADSHEET_DAYS = (32874, 73051)  # The years 1990 to 2100.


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

    def of_each(self, tags: Sequence[Array | None], notes: list[str]) -> list[tuple[Array, Array, Array]]:
        """For each tag's rows that have a time: their places among those rows, their runs, and their steady times."""
        timed = [self._of(rows) for rows in tags]
        if not self.is_local:
            return timed
        # All tags are read together, since one that is seldom recorded does not show that the clock went back.
        run_count = 1 if self.runs is None else int(self.runs.max()) + 1
        groups = np.concatenate([number * run_count + runs for number, (_, runs, _) in enumerate(timed)])
        local = np.concatenate([seconds for *_, seconds in timed])
        steady = steady_times(local, groups, self.zone, notes, per_tag=len(tags) > 1)
        parts = np.split(steady, np.cumsum([len(places) for places, *_ in timed])[:-1])
        return [(places, runs, seconds) for (places, runs, _), seconds in zip(timed, parts, strict=True)]

    def _of(self, rows: Array | None) -> tuple[Array, Array, Array]:
        chosen = slice(None) if rows is None else rows
        places = np.flatnonzero(~np.isnan(self.seconds[chosen]))
        seconds, files = self.seconds[chosen][places], self.files[chosen][places]
        runs = np.zeros(len(places), np.int32) if self.runs is None else self.runs[chosen][places]
        if self.is_local and len(files) and files[0] != files[-1]:
            order = _oldest_file_first(seconds, files)
            places, runs, seconds = places[order], runs[order], seconds[order]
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
    if clock.is_local and clock.is_zoned:
        raise TillerError(f"Some times in {context.source} name their zone and others do not. Export them all alike.")
    if others and any(np.ptp(np.nan_to_num(other - seconds, nan=np.nanmax(other - seconds))) for other in others):
        # Read the wrong way round, each day lies a month from the next.
        if _span(others[0]) < 5 * _span(seconds):
            raise clock.refuse_open_date("the task's `dates`:")
        context.notes.append(
            f"{clock.open_date}. Such dates are read so that the days follow one another, from"
            f" {as_date(np.nanmin(seconds)):%d %B %Y}. If that is wrong, set `dates` in the task."
        )
    if not clock.has_dates and not clock.has_no_days:
        scale = _seconds_per_unit(seconds, records.time_unit, records.time_name, context.source)
        if scale != 1:
            seconds = seconds * scale
            context.notes.append(f"The log's times are taken to count in units of {scale:g} seconds.")
    if _span(seconds) > 200 * 365 * _DAY:
        raise TillerError(f"The times in {context.source} span over 200 years. They must be dates or seconds.")
    if runs is None and context.columns.separate_files:
        runs = files
    kinds = {name: getattr(clock, name) for name in ("is_local", "has_dates", "has_no_days")}
    return Timeline(seconds=seconds, files=files, runs=runs, zone=zone, **kinds)


def _seconds_per_unit(times: Array, unit: str | None, column: str, source: str) -> float:
    """From the column's unit or the last word of its name, or else from the size of its numbers."""
    if scale := seconds_in(unit or "") or seconds_in(re.split(r"[\W_]", column)[-1]):
        return scale
    times = np.unique(times[~np.isnan(times)][:10_000])
    is_serial = _SPREADSHEET_DAYS[0] < times[0] < _SPREADSHEET_DAYS[1] and len(times) > 1 and np.diff(times).min() < 0.1
    digits = np.stack([times % 100, times // 100 % 100])
    if is_serial or (np.ptp(times) > 10_000 and times[-1] < 240_000 and len(times) > 60 and (digits < 60).all()):
        other = f"a spreadsheet's days, name it '{column} [d]'" if is_serial else "HHMMSS, export it with colons"
        raise TillerError(
            f"The unit of '{column}' in {source} is unclear. If it holds seconds, name it '{column} [s]'. If it holds"
            f" {other}."
        )
    return next((scale for size, scale in _EPOCH_UNITS.items() if times[0] > size), 1)


def _oldest_file_first(seconds: Array, files: Array) -> Array:
    """The order that turns each file oldest row first, and then takes the files by their first times."""
    parts = np.split(np.arange(len(files)), np.flatnonzero(np.diff(files)) + 1)
    parts = [rows[::-1] if np.sign(np.diff(seconds[rows])).sum() < 0 else rows for rows in parts]
    return np.concatenate(sorted(parts, key=lambda rows: seconds[rows[0]]))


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
