"""The one way in for logs."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from tiller.core.errors import TillerError
from tiller.data.actions import declare_actions
from tiller.data.columns import ACTION_OPTIONS, Columns, flag, given_options
from tiller.data.dataset import Dataset
from tiller.data.room import Room
from tiller.data.steps import Reading
from tiller.data.store import MANIFEST, read_store


class Frame(Protocol):
    """A pandas or Polars data frame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Log: TypeAlias = str | os.PathLike[str] | Frame | Mapping[str, Any] | Sequence[Mapping[str, Any]]
DataSource: TypeAlias = Dataset | Log


def load_dataset(log: Log, *, columns: Columns | None = None) -> Dataset:
    """Read and check a log. `columns` says whatever cannot be told from the log itself.

    `log` is a file, a folder or a pattern of CSV, Parquet, JSON lines, NPZ or pickles, compressed or not; a D4RL or
    d3rlpy file; a Minari dataset or its id; or a store, which is read in place. From Python, it may also be a pandas or
    Polars frame, a dict of arrays with a row for each step, or a list of such dicts with one for each episode.
    """
    return as_dataset(log, columns)


def as_dataset(data: DataSource, columns: Columns | None, scratch: Path | None = None) -> Dataset:
    """With `scratch`, large arrays are kept in files there and not in memory."""
    columns = columns or Columns()
    given = given_options(columns)
    if isinstance(data, str | os.PathLike):
        data = resolve_source(data)
    source = data.source if isinstance(data, Dataset) else str(data) if isinstance(data, Path) else "the data"
    reading = Reading(source, columns, Room(source, scratch))
    if isinstance(data, Path) and (data / MANIFEST).is_file():
        data = read_store(data)
    if isinstance(data, Dataset):
        _require_only(ACTION_OPTIONS, reading)
        if not given:
            return data
        given = {**data.columns, **given}
    else:
        data = _read(data, reading)
        given |= {part: list(data.parts[part]) for part in ("observation", "action") if part in data.parts}
    return dataclasses.replace(declare_actions(data, columns, reading.room), columns=given)


def resolve_source(path: str | os.PathLike[str]) -> Path:
    """The path that `path` stands for: itself, or for a Minari id its folder, after any download."""
    path = Path(path).expanduser()
    if path.exists():
        return path
    from tiller.data.readers.minari import fetch_minari, is_minari_id

    return fetch_minari(path.as_posix()) if is_minari_id(path) else path


def _read(log: Any, reading: Reading) -> Dataset:
    # Imported here, so that training online or from a store does not load Arrow.
    from tiller.data.readers import arrays, delimited, hdf5, json_lines, minari, parquet
    from tiller.data.sources import File, find_files, plain_files
    from tiller.data.tables.chunks import Chunk
    from tiller.data.tables.episodes import read_table

    if not isinstance(log, Path):
        return read_table(arrays.read_object(log, reading.source, reading), reading)
    if folder := minari.minari_folder(log):
        _require_only(ACTION_OPTIONS, reading)
        return minari.read_minari(folder, reading)
    readers = {
        "CSV": delimited.read_delimited,
        "Parquet": parquet.read_parquet,
        "JSON lines": json_lines.read_json_lines,
        "NPZ": arrays.read_npz,
        "pickle": arrays.read_pickle,
    }

    def chunks(files: Iterable[File], first: File) -> Generator[Chunk, None, None]:
        for file in files:
            if file.kind != first.kind:
                raise TillerError(
                    f'{log} holds both {first.name} and {file.name}. Choose with a pattern, as in "*.csv".'
                )
            yield from readers[file.kind](file, reading)

    with contextlib.closing(plain_files(find_files(log, reading.notes), reading.room.folder)) as files:
        if (first := next(files, None)) is None:
            raise TillerError(f"{log} holds no kind of log that Tiller reads.")
        if first.kind != "HDF5":
            with contextlib.closing(chunks(itertools.chain([first], files), first)) as table:
                return read_table(table, reading)
        _require_only((*ACTION_OPTIONS, "episode_length"), reading)
        data = hdf5.read_hdf5(first, reading)
        if second := next(files, None):
            raise TillerError(f"{log} holds both {first.name} and {second.name}, but an HDF5 log is one file.")
        return data


def _require_only(options: Sequence[str], reading: Reading) -> None:
    if others := [name for name in given_options(reading.columns) if name not in options]:
        raise TillerError(
            f"{flag(others[0])} is for a table only, and {reading.source} is already split into its parts."
        )
