"""Telling from their cells which columns hold the time, where their names leave that open."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.episodes import ReadContext
from tiller.data.io.table.chunk import Chunk
from tiller.data.io.table.column_roles import bare_name
from tiller.data.io.table.decimal_marks import DecimalMarks
from tiller.data.io.table.parse_values import Cells
from tiller.data.io.table.timestamps import Clock, joined_times

_SAMPLE, _FIRST_OF_MANY = 20, 30
_UNIT = r"[mun]?s|m?secs?|(milli)?seconds?|mins?|minutes?|h|hrs?|hours?"
_WHOSE = r"sim(ulation)?|wall|clock|elapsed|unix|epoch|utc|local|log|sample|event|record|run|system|date"
_TIME = re.compile(
    rf"(({_WHOSE})_?)*(time|time_?stamp|date|datum|fecha|(uhr)?zeit(stempel)?|temps|tiempo|elapsed|clock)"
    rf"(_?({_UNIT}|{_WHOSE}|gmt))?|(created|recorded|logged|measured)_?(at|on)|secs?|seconds|minutes|hours?"
    r"|t_(m?s|m?secs?)"
)
_OF_A_DATE = (r"years?|yr|jahr", r"months?|monat", r"days?|tag")
_OF_A_DAY = (r"hours?(_ending|_of_day)?|hr|hh|he|stunde|hora|heure", r"minutes?|mm", r"seconds?|secs?|ss")
_MAY_BE_DATE = re.compile(r".*(\d[-/.]\w+[-/.]\d|\d:\d\d|[a-z]{3}.*\d\d|\d{8}[t_ -]?\d{4}).*", re.IGNORECASE)
_SINCE_1970 = re.compile(r"1\d{9}(\d{3}){0,3}([.,]\d+)?")


def sample_cells(chunk: Chunk, context: ReadContext, names: Collection[str] | None = None) -> dict[str, Cells]:
    """These columns may play no part, so each has decimal marks of its own."""
    arrays = ((".".join(path), array) for path, array in chunk.columns)
    return {
        name: Cells(array, name, chunk.file, lambda row: f"data row {row + 1}", DecimalMarks(chunk, context))
        for name, array in arrays
        if names is None or name in names
    }


def date_columns(head: Mapping[str, Cells]) -> list[str]:
    """The columns that together give each row's date and time of day, as far as the table has them."""
    kinds = {name: time_kind(cells) for name, cells in head.items()}

    def best(kind: str) -> list[str]:
        found = [name for name in head if kinds[name] == kind]
        found.sort(key=lambda name: (len(head[name].array[:_SAMPLE].unique()) == 1, not is_named_as_time(name)))
        return found[:1]

    def named(patterns: tuple[str, ...]) -> list[str]:
        found = list[str]()
        for pattern in map(re.compile, patterns):
            if not (name := next((name for name in head if pattern.fullmatch(name.lower().replace(" ", "_"))), None)):
                break
            found.append(name)
        return found

    if moments := best("moment"):
        return moments
    days = best("date") or (parts if len(parts := named(_OF_A_DATE)) == 3 else [])
    return days + (best("time of day") or (named(_OF_A_DAY) if days else []))


def time_kind(cells: Cells) -> str | None:
    """Whether the first cells are each a "moment", a "date" or a "time of day"."""
    if not pa.types.is_temporal(cells.array.type) and not (cells.is_text and _MAY_BE_DATE.fullmatch(_first(cells))):
        return None
    clock, some = Clock(None), dataclasses.replace(cells, array=cells.array.drop_null()[:_SAMPLE])
    try:
        clock.add(some, np.ones(len(some.array), bool))
    except (TillerError, pa.ArrowException):
        return None
    if clock.has_dates:
        return "moment" if np.nansum(next(clock.readings()) % 86400) else "date"
    return "time of day" if clock.has_no_days else None


def holds_dates(cells: Cells) -> bool:
    """Whether the column holds times that cannot be read as numbers."""
    return bool(time_kind(cells)) and _numbers(cells) is None


def is_named_as_time(name: str) -> bool:
    if name[-1:].isdigit() or name.startswith("T_"):  # T_s is a surface's temperature.
        return False
    words = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
    return bool(_TIME.fullmatch(words) or _TIME.fullmatch(re.sub(r"[\W_]+", "_", bare_name(name))))


def is_reading(cells: Cells, ids: Cells | None = None) -> bool:
    """Whether a column named t or T is a temperature, rather than the time."""
    if (values := _numbers(cells)) is None:
        return False
    groups = np.zeros(len(values)) if ids is None else ids.text().dictionary_encode().indices.fill_null(-1).to_numpy()
    groups, values = groups[known := ~np.isnan(values)], values[known]
    order = np.argsort(groups, kind="stable")
    groups, values = groups[order], values[order]
    if not (inside := np.diff(groups) == 0).any() or values.min() > 1e8:
        return False
    steps, gaps = np.diff(values)[inside], np.diff(values[np.lexsort((values, groups))])[inside]
    if cells.name == "t":  # A reading drifts up and down, where shuffled times leap about.
        is_count = ids is None and _is_even(np.diff(np.unique(values))) and not (steps == 0).any()
        drifts = len(steps) > _SAMPLE and np.std(steps) < np.std(values)
        return bool(drifts and not is_count and 0.25 < (steps < 0).mean() < 0.75)
    has_runs = _is_even(steps) or (_is_even(gaps) and gaps.min() > 0)
    if values.min() in (0, 1):
        return not (has_runs or (steps > 0).mean() > 0.8 or (steps < 0).all())
    return not (has_runs and len(steps) > _SAMPLE and not (values % 1).any())


@dataclass
class Witness:
    """Columns that look like the time, though nobody named them so. They may show that the rows are out of order."""

    names: list[str]
    clock: Clock
    is_trusted: bool
    """Whether it is surely a time, so that rows in which it runs backwards are newest first."""
    is_broken: bool = False

    @property
    def name(self) -> str:
        return "+".join(self.names)

    def add(self, chunk: Chunk, context: ReadContext) -> None:
        try:
            if not self.is_broken:
                cells = sample_cells(chunk, context, self.names)
                times = joined_times([cells[name] for name in self.names])
                self.clock.add(times, np.ones(len(times.array), bool))
        except (TillerError, KeyError, pa.ArrowException):
            self.is_broken = True


def find_witness(head: Mapping[str, Cells], readings: Collection[str], dates: str | None) -> Witness | None:
    """`readings` are the columns that the user asked for as observations, which may be anything."""
    names = date_columns(head)
    is_trusted = bool(names) and (time_kind(head[names[0]]) != "time of day" or is_named_as_time(names[0]))
    if not names:
        is_trusted = bool(names := [name for name in head if _counts_time(name, head[name], readings)][:1])
    if not names:
        others = [name for name in head if name not in readings][:_FIRST_OF_MANY]
        names = [name for name in others if _counts_down(head[name])][:1]
    is_trusted = is_trusted and not set(names) <= set(readings)
    return Witness(names, Clock(dates), is_trusted) if names else None


def _counts_time(name: str, cells: Cells, readings: Collection[str]) -> bool:
    if is_named_as_time(name):
        return pa.types.is_duration(cells.array.type) or _numbers(cells) is not None
    return name not in readings and bool(_SINCE_1970.fullmatch(_first(cells))) and _numbers(cells) is not None


def _counts_down(cells: Cells) -> bool:
    values = _numbers(dataclasses.replace(cells, array=cells.array[:4]))
    return values is not None and len(values) > 2 and _is_even(steps := np.diff(values)) and steps[0] < 0


def _is_even(steps: Array) -> bool:
    usual = np.median(steps) if len(steps) else 0
    return bool(usual and 2 * np.isclose(steps, usual, 1e-3, 0).sum() > len(steps))


def _numbers(cells: Cells) -> Array | None:
    if pa.types.is_nested(cells.array.type):
        return None
    try:
        values, absent = cells.scalars(np.ones(len(cells.array), bool))
    except TillerError:
        return None
    return np.where(absent, np.nan, values)


def _first(cells: Cells) -> str:
    array: Any = cells.array
    if not len(array) or pa.types.is_nested(array.type) or pa.types.is_temporal(array.type):
        return ""
    shown = (str(cell).strip() for at in range(min(len(array), _SAMPLE)) if (cell := array[at].as_py()) is not None)
    return next(filter(None, shown), "")[:80]
