"""The episodes that a table marks for itself, with ids, flags or next observations."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tiller.core.specs import spec_leaves
from tiller.core.trees import Array, lookup
from tiller.data.dataset import Dataset
from tiller.data.io.episodes import ReadContext
from tiller.data.io.table.chunk import Chunk, from_numpy
from tiller.data.io.table.column_roles import is_done, is_usual
from tiller.data.io.table.read import read_table
from tiller.data.io.table.time_columns import find_witness, sample_cells
from tiller.data.plant.columns import ColumnIndex
from tiller.data.plant.records import Series

MARKERS = ("episode", "terminated", "truncated", "episode_start")
_ROW = "tiller row"


class LoggedEpisodes(NamedTuple):
    rows: Array
    """The table's rows, in order."""
    lengths: Array
    terminated: Array
    is_marked: bool
    """False if each file is simply one episode."""


class Markers:
    """Sets aside the columns that order a table and end its episodes, and has the plain reader make sense of them."""

    def __init__(self, first: Chunk, context: ReadContext, taken: Collection[str], *, with_time: bool) -> None:
        names = [".".join(path) for path, _ in first.columns]
        parts = (*MARKERS, "time") if with_time else MARKERS
        index, given = ColumnIndex(names, first.file), {part: getattr(context.columns, part) for part in parts}
        used = {found[0] for column in taken if (found := index.find(column))}
        by_part = {
            part: [name for name in names if name not in used and is_usual(part, name)]
            if column is None
            else [index.require(name)[0] for name in ([column] if index.find(column) else column.split("+")) if name]
            for part, column in given.items()
        }
        by_part["done"] = [name for name in names if name not in used and is_done(name)]
        self.columns = {name for found in by_part.values() for name in found}
        self.is_marked = any(found for part, found in by_part.items() if part != "time")
        self._kept = set(self.columns)
        if with_time and context.columns.time is None:  # These may show that the rows are newest first.
            others = sample_cells(first, context, set(names) - used)
            if witness := find_witness(others, (), context.columns.dates):
                self._kept.update(witness.names)
        columns = {
            "observation": (_ROW,),
            "action": ("tiller action",),
            "reward": "tiller reward",
            "episode_length": None,
        }
        self._context = dataclasses.replace(context, columns=dataclasses.replace(context.columns, **columns), notes=[])  # type: ignore[arg-type]
        self._chunks, self._rows = list[Chunk](), 0

    def add(self, chunk: Chunk) -> None:
        count = chunk.rows
        columns = [(path, cells) for path, cells in chunk.columns if ".".join(path) in self._kept]
        zeros = pa.array(np.zeros(count, np.float32))
        columns += [((_ROW,), pa.array(self._rows + np.arange(count))), (("tiller action",), zeros)]
        self._chunks.append(dataclasses.replace(chunk, columns=[*columns, (("tiller reward",), zeros)], record=None))
        self._rows += count

    def episodes(self, notes: list[str]) -> LoggedEpisodes:
        data = read_table(self._chunks, self._context, blank_flags=True)
        notes += [
            note for note in data.notes if not note.startswith(("No id or flag", "No flag shows", "These columns"))
        ]
        self.columns.update(data.parts.get("time", ()))
        is_marked = self.is_marked or self._chunks[0].is_episode
        return LoggedEpisodes(data.observations.ravel(), data.lengths, data.terminated, is_marked)


def with_final_rows(
    episodes: LoggedEpisodes,
    series: dict[str, Series],
    successors: dict[str, Series],
    decisions: Iterable[str],
    *,
    looks_ahead: bool,
    notes: list[str],
) -> LoggedEpisodes:
    """Put `series` in order, with a last row for each episode whose outcome is logged in the `successors` of a row.

    No step starts at an episode's last row. A termination with no logged outcome gets a copy of the row before as a
    stand-in, unless the reward `looks_ahead` to it.
    """
    rows, last = episodes.rows, np.zeros(len(episodes.rows), bool)
    last[ends := np.cumsum(episodes.lengths) - 1] = True
    terminated = np.zeros_like(last)
    terminated[ends] = episodes.terminated
    now, then = ({name: _on_rows(each, rows) for name, each in table.items()} for table in (series, successors))
    breaks = np.zeros_like(last)
    for name, reached in then.items():
        reached, seen = reached[:-1].astype(np.float32), now[name][1:].astype(np.float32)
        breaks[:-1] |= (reached != seen) & np.isfinite(reached + seen) & ~last[:-1]
    if breaks.any():
        notes.append(
            f"At {breaks.sum():,} rows, the next observation is not the following row's observation. Episodes are split"
            " there, as truncated. Check for missing rows or end flags."
        )
    ends = np.flatnonzero(last | breaks)
    has_closing_row = np.all([np.isnan(now[name][ends]) for name in decisions], 0)
    added = ends[~has_closing_row & (bool(then) | (terminated[ends] & (not looks_ahead)))]
    closing = ends[has_closing_row]
    for name, values in now.items():
        values[closing] = np.where(np.isnan(values[closing]), values[closing - 1], values[closing])
        series[name] = Series(None, np.insert(values, added + 1, then.get(name, values)[added]))
    lengths = np.diff(ends, prepend=-1) + np.isin(ends, added)
    return LoggedEpisodes(np.insert(rows, added + 1, rows[added]), lengths, terminated[ends], episodes.is_marked)


def as_chunks(data: Dataset) -> Iterator[Chunk]:
    """A dataset as a table, with a row for each observation. A final one has no action and no reward."""
    sizes = data.lengths + data.has_final_observation
    steps = np.repeat(data.starts - data.observation_starts, sizes) + np.arange(sizes.sum())
    final, ends = np.zeros(len(steps), bool), np.cumsum(sizes) - 1
    final[ends] = data.has_final_observation
    columns = {"episode": np.repeat(np.arange(data.episodes), sizes), "terminated": np.zeros_like(final)}
    columns["terminated"][ends] = data.terminated
    for part, tree in (("observation", data.observations), ("action", data.actions), ("reward", data.rewards)):
        for path, leaf in spec_leaves(getattr(data.specs, part)).items():
            if getattr(leaf, "is_image", False):
                continue
            values = lookup(tree, path)
            if part != "observation":
                values = values[steps - final].astype(np.float64)
                values[final] = np.nan
            columns[path or part] = values
            columns |= dict(zip(getattr(leaf, "names", ()), values.T, strict=False))
    yield Chunk(
        file=data.source, columns=[((name,), from_numpy(each)) for name, each in columns.items()], is_array=True
    )


def _on_rows(series: Series, rows: Array) -> Array:
    if series.rows is None:
        return series.values[rows]
    values = np.full(len(rows), np.nan)
    values[series.rows] = series.values
    return values[rows]
