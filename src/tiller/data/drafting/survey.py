"""Reading a log of which nothing is known: which columns hold the time, and what each of the others holds."""

import contextlib
import dataclasses
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.episodes import ReadContext
from tiller.data.io.load import as_table
from tiller.data.io.table.chunk import Chunk
from tiller.data.io.table.column_roles import bare_name, is_done, is_usual
from tiller.data.io.table.decimal_marks import DecimalMarks
from tiller.data.io.table.parse_values import Cells
from tiller.data.io.table.pivot import TAG, VALUE
from tiller.data.io.table.time_columns import date_columns, is_named_as_time, is_reading
from tiller.data.io.table.timestamps import Clock
from tiller.data.plant.logged_episodes import MARKERS
from tiller.data.plant.records import Layout, Records, Series
from tiller.data.plant.resampling import resample
from tiller.data.plant.timeline import Timeline, read_timeline
from tiller.data.plant.values import as_numbers
from tiller.tasks.task import MOST_TAGS

_SAMPLE, _MOST_WORDS = 2000, 12
_CLOCK = re.compile(r"(elapsed|date|unix|epoch)?[\W_]?(time(stamp)?|zeit|temps)([\W_]\w+)?|t|ts|sec(ond)?s?|elapsed")


@dataclass(frozen=True, kw_only=True)
class Survey:
    time: tuple[str, ...]
    long: Mapping[str, str] | None
    period: float | None
    numbers: dict[str, Array]
    """By column, on rows one period apart, with NaN where there is no value."""
    words: dict[str, list[str]]
    """The columns that hold a few words."""
    others: list[str]
    units: Mapping[str, str]


def survey(log: Any, context: ReadContext) -> Survey:
    """The log is read twice: a sample to tell the kinds of column, then all of it."""
    context = dataclasses.replace(context, tags=())
    with as_table(log, dataclasses.replace(context, notes=[])) as chunks:
        time, long, samples = _sample(chunks, context)
    kinds = {name: _kind(cells) for name, cells in samples.items() if name not in time and not _is_marker(name)}
    columns = {f"{name}[{at}]" if size > 1 else name: size for name, size in kinds.items() for at in range(size or 1)}
    if len(columns) > MOST_TAGS:
        raise TillerError(f"{context.source} has over {MOST_TAGS:,} columns, the limit for a task. Export fewer.")
    worded = {name: () for name, size in columns.items() if not size and _has_few_words(samples[name])}
    read = {name: name for name, size in columns.items() if size or name in worded}
    layout = Layout(
        columns=read, time=time, dates=context.columns.dates, long=long, words=worded, optional=frozenset(read)
    )
    records = Records(layout, context)
    with as_table(log, context) as chunks:
        for chunk in chunks:
            records.add(chunk)
    series = records.finish()
    codes = {name: np.unique(series.pop(name).values) for name in worded}
    if len(series) < 2:
        raise TillerError(f"{context.source} has fewer than two columns of numbers: one to measure and one to set.")
    period, numbers = _on_grid(series, records, time, context)
    return Survey(
        time=time,
        long=long,
        period=period,
        numbers=numbers,
        words={name: [word for word, code in records.codes.items() if code in held] for name, held in codes.items()},
        others=[name for name in columns if name not in read],
        units=records.units,
    )


def _on_grid(
    series: dict[str, Series], records: Records, time: tuple[str, ...], context: ReadContext
) -> tuple[float | None, dict[str, Array]]:
    if time:
        timeline = read_timeline(records, context, context.columns.timezone, None)
    else:
        timeline = Timeline(seconds=np.arange(records.rows, dtype=float), files=np.zeros(records.rows, int))
    names = list(series)
    grid = resample(
        series, timeline, context, period=None, valid={}, paced_by=names, settings=names, is_long=records.is_long
    )
    return grid.period if time else None, grid.values


def _sample(
    chunks: Iterable[Chunk], context: ReadContext
) -> tuple[tuple[str, ...], dict[str, str] | None, dict[str, Cells]]:
    """The time columns, any `long` table, and the first cells of each column or tag."""
    samples, tagged = dict[str, Cells](), defaultdict[str, list[Any]](list)
    time, long = None, None
    for chunk in (chunk for chunk in chunks if chunk.rows):
        marks = DecimalMarks(chunk, context)
        whole = {".".join(path): array for path, array in chunk.columns}
        head = {name: Cells(array[:_SAMPLE], name, chunk.file, _row, marks) for name, array in whole.items()}
        if time is None:
            time = _time_columns(head, context)
            long = _long_columns({name: cells for name, cells in head.items() if name not in time}) if time else None
        if long is None:
            samples = samples | head | samples
        elif long["tag"] in whole and long["value"] in whole:
            tags = dataclasses.replace(head[long["tag"]], array=whole[long["tag"]]).text().dictionary_encode()
            values = dataclasses.replace(head[long["value"]], array=whole[long["value"]])
            which = tags.indices.fill_null(-1).to_numpy()
            for number, tag in enumerate(tags.dictionary.to_pylist()[: MOST_TAGS + 1]):
                if sum(map(len, tagged[tag])) < _SAMPLE:
                    tagged[tag].append(values.array.take(np.flatnonzero(which == number)[:_SAMPLE]))
                    samples[tag] = dataclasses.replace(values, array=pa.concat_arrays(tagged[tag]))
    if time is None:
        raise TillerError(f"{context.source} has no rows of data.")
    return time, long, samples


def _time_columns(head: Mapping[str, Cells], context: ReadContext) -> tuple[str, ...]:
    if (time := context.columns.time) is not None:
        return (time,) if time in head else tuple(filter(None, time.split("+")))
    if any(map(_is_marker, head)):
        return ()
    if dates := date_columns(head):
        return tuple(dates)
    for name, cells in head.items():
        clock, some = Clock(None), dataclasses.replace(cells, array=cells.array.drop_null()[:20])
        if len(some.array) and (_CLOCK.fullmatch(bare_name(name)) or is_named_as_time(name)):
            with contextlib.suppress(TillerError, pa.ArrowException):
                clock.add(some, np.ones(len(some.array), bool))
                steps = np.diff(next(clock.readings()))
                is_steady = steps.any() and ((steps >= 0).all() or (steps <= 0).all())
                if is_steady and not (name == "T" and is_reading(cells)):
                    return (name,)
    return ()


def _long_columns(head: Mapping[str, Cells]) -> dict[str, str] | None:
    tags = [name for name, cells in head.items() if cells.is_text and not _kind(cells)]
    values = [name for name in head if VALUE.fullmatch(bare_name(name))]
    if len(head) == 2 and len(tags) == 1:
        return {"tag": tags[0], "value": next(name for name in head if name != tags[0])}
    tags = [name for name in tags if TAG.fullmatch(bare_name(name))]
    return {"tag": tags[0], "value": values[0]} if tags and values else None


def _kind(cells: Cells) -> int:
    """How many numbers a cell holds, or 0 for a column of anything else."""
    try:
        values = as_numbers(cells).reshape(len(cells.array), -1)
    except TillerError as error:
        if "group" in str(error):
            raise
        return 0
    return values.shape[1] if np.isfinite(values).any() or np.isnan(values).all() else 0


def _has_few_words(cells: Cells) -> bool:
    return cells.is_text and len(cells.array.unique()) <= _MOST_WORDS


def _is_marker(name: str) -> bool:
    return is_done(name) or any(is_usual(part, name) for part in MARKERS)


def _row(row: int) -> str:
    return f"data row {row + 1}"
