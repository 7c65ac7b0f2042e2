"""From files to the reader of their format."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from tiller.core.errors import TillerError
from tiller.data.concatenation import concatenate
from tiller.data.dataset import Dataset
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import File, find_files, kind_of
from tiller.data.io.formats import arrays, arrow, delimited, hdf5, json_lines, lerobot, rllib, workbook
from tiller.data.io.formats.episode_rows import split_episode_rows
from tiller.data.io.formats.parquet import read as parquet
from tiller.data.io.sources import LogList, holds_episodes
from tiller.data.io.table.chunk import Chunk
from tiller.data.io.table.read import read_table

_TABLE_READERS = {
    "CSV": delimited.read_delimited,
    "workbook": workbook.read_workbook,
    "Parquet": parquet.read_parquet,
    "Arrow": arrow.read_arrow,
    "JSON lines": json_lines.read_json_lines,
    "NPZ": arrays.read_npz,
    "pickle": arrays.read_pickle,
}


def is_one_table(logs: LogList, context: ReadContext) -> bool:
    """Files of one kind are read together, as a pattern's are. Under a task, so are folders and patterns of tables."""
    if not all(isinstance(each, Path) and not holds_episodes(each) for each in logs.entries):
        return False
    are_files = all(each.is_file() for each in logs.entries)
    return context.tags is not None or (are_files and len(set(map(kind_of, logs.entries))) == 1)


def files_of(path: Path, context: ReadContext) -> list[Path]:
    if lerobot.is_lerobot(path):
        return lerobot.frame_files(path, context)
    return arrow.saved_files(path, context) if arrow.is_saved_dataset(path) else find_files(path, context.notes)


@contextlib.contextmanager
def read_files(files: Iterator[File], count: int, context: ReadContext) -> Iterator[Dataset | Iterable[Chunk]]:
    """One table from all the `files` of `count` paths, unless each file is a dataset with spaces of its own."""
    if (first := next(files, None)) is None:
        raise TillerError(f"{context.source} holds no kind of log that Tiller reads.")
    files = _of_one_kind(first, files, context.source)
    are_converted = count > 1 and context.tags is None and first.kind == "Parquet" and parquet.is_converted(first)
    if not (first.kind == "HDF5" or are_converted):
        with contextlib.closing(_chunks(files, context)) as table:
            yield table
        return
    parts = [_dataset(file, context) for file in files]
    data = parts[0] if len(parts) == 1 else concatenate(parts, context.source, context.allocator)
    yield dataclasses.replace(data, source=context.source, notes=(*context.notes, *data.notes))


def _of_one_kind(first: File, others: Iterable[File], source: str) -> Iterator[File]:
    for file in itertools.chain([first], others):
        if file.kind != first.kind:
            raise TillerError(
                f'{source} holds both {first.name} and {file.name}. Choose with a pattern, as in "*.csv", or list them.'
            )
        yield file


def _chunks(files: Iterable[File], context: ReadContext) -> Generator[Chunk, None, None]:
    for file in files:
        chunks = _TABLE_READERS[file.kind](file, context)
        if file.kind in ("Parquet", "Arrow"):
            chunks = lerobot.with_usual_names(rllib.unpack_recording(chunks, context), context)
        yield from split_episode_rows(chunks, context)


def _dataset(file: File, context: ReadContext) -> Dataset:
    own = dataclasses.replace(context, source=file.name, notes=[], left_out={})
    return hdf5.read_hdf5(file, own) if file.kind == "HDF5" else read_table(_chunks([file], own), own)
