"""Logs held as named arrays: NPZ files, pickles, and arrays or data frames from Python."""

import contextlib
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import File, refusing_damage, require_modest_archive, unpacked
from tiller.data.io.formats.safe_pickle import load_plain
from tiller.data.io.table.chunk import Chunk, Column, from_records, make_columns, require_equal_lengths, wanted_columns
from tiller.data.io.table.column_roles import infer_roles, is_usual, names_reward

_CHUNK_BYTES = 2**22


def read_npz(file: File, context: ReadContext) -> Iterator[Chunk]:
    with refusing_damage(file.name), zipfile.ZipFile(file.path) as archive, contextlib.ExitStack() as scratch:
        require_modest_archive(archive, file.path, file.name)
        arrays = {}
        for member in archive.namelist():
            if (name := member.removesuffix(".npy")) != "infos":  # It is pickled, and never needed.
                plain = scratch.enter_context(unpacked(archive, member, context.allocator.folder))
                arrays[name] = _load_npy(plain, f"{file.name}: {name}")
        split = "indices" in arrays and "acts" in arrays
        yield from read_object(
            list(_imitation_episodes(arrays, file.name, context)) if split else arrays, file.name, context
        )


def read_pickle(file: File, context: ReadContext) -> Iterator[Chunk]:
    context.allocator.require(file.path.stat().st_size)
    with file.path.open("rb") as stream:
        yield from read_object(load_plain(stream, file.name), file.name, context)


def read_object(log: Any, source: str, context: ReadContext) -> Iterator[Chunk]:
    """A frame, a record array, a dict of arrays, or a list of dicts that are each an episode or each a step."""
    if isinstance(log, np.ndarray) and log.dtype.names:
        log = {name: log[name] for name in log.dtype.names}
    if isinstance(log, Mapping):
        yield from _chunks(make_columns(log, source), source, context)
    elif (hasattr(log, "__arrow_c_stream__") or hasattr(log, "reset_index")) and not hasattr(log, "dtype"):
        yield from _chunks(_frame_columns(log, source), source, context)
    elif not isinstance(log, list | tuple) or not all(isinstance(each, Mapping) for each in log):
        raise TillerError(
            f"{source} is of type {type(log).__name__}, but a log is a path, a data frame, a dict of arrays, or a list"
            " of dicts."
        )
    elif log and _is_one_step(log[0], context):
        yield from _chunks(from_records(log, source), source, context)
    else:
        for number, episode in enumerate(log):
            name = f"{source}, episode {number}"
            yield from _chunks(make_columns(_flags_by_step(episode, context), name), name, context, is_episode=True)


def _is_one_step(record: Mapping[Any, Any], context: ReadContext) -> bool:
    rewards = [value for key, value in record.items() if names_reward(str(key), context.columns)]
    if rewards or context.tags is None:
        return not all(map(np.ndim, rewards))
    return not any(map(np.ndim, record.values()))


def _flags_by_step(episode: Mapping[Any, Any], context: ReadContext) -> Mapping[Any, Any]:
    """A single true or false for a whole episode, such as `terminated`, is a flag on its last step."""
    steps = next((np.size(episode[key]) for key in episode if names_reward(str(key), context.columns)), 0)
    last = np.arange(steps) == steps - 1
    return {key: last & each if isinstance(each, bool | np.bool_) else each for key, each in episode.items()}


def _load_npy(path: Path, name: str) -> Any:
    try:
        with path.open("rb") as stream:
            formats = np.lib.format
            old = formats.read_magic(stream) == (1, 0)
            _, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(stream)
            if not dtype.hasobject:
                return np.asarray(np.load(path, mmap_mode="r"))
            content = load_plain(stream, name)
    except TillerError:
        raise
    except ValueError as error:
        raise TillerError(f"{name} is not a whole NumPy array: {error}") from None
    return content.item() if isinstance(content, np.ndarray) and not content.ndim else content  # Such as a dict.


def _imitation_episodes(arrays: Mapping[str, Any], source: str, context: ReadContext) -> Iterator[dict[str, Any]]:
    """`indices` split the steps into episodes, and `obs` has one more row in each."""
    starts, steps = [0, *arrays["indices"].tolist()], len(arrays["acts"])
    flag = "terminated" if "terminated" in (context.columns.terminated, context.columns.truncated) else "terminal"
    wanted = {"obs": steps + len(starts), "rews": steps, "terminal": len(starts)}
    for name, rows in wanted.items():
        if (held := len(arrays.get(name, ()))) != rows:
            raise TillerError(f"{source}: {name} has {held:,} rows, but acts and indices call for {rows:,}.")
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], steps], strict=True)):
        if not 0 <= start < end <= steps:
            raise TillerError(f"{source}: indices must rise, and stay within the {steps:,} rows of acts.")
        episode = {name: arrays[name][start:end] for name in ("acts", "rews")}
        episode["obs"] = arrays["obs"][start + number : end + number + 1]
        yield episode | {flag: bool(arrays["terminal"][number])}


def _frame_columns(frame: Any, source: str) -> list[Column]:
    if not hasattr(frame, "reset_index"):
        table = pa.table(frame)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        # pandas goes a column at a time, since one of mixed types would stop the rest.
        index = [name for name in frame.index.names if name is not None and name not in frame.columns]
        named = [(name, _from_pandas(cells)) for name, cells in (frame.reset_index(index) if index else frame).items()]
    return [column for name, cells in named for column in make_columns({name: cells}, source)]


def _from_pandas(series: Any) -> Any:
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        return series.tolist()


def _chunks(columns: list[Column], source: str, context: ReadContext, is_episode: bool = False) -> Iterator[Chunk]:
    if is_episode:
        columns = _with_closing_row(columns, source, context)
    columns = require_equal_lengths(columns, context, source)
    rows = len(columns[0][1])
    count = max(_CHUNK_BYTES * rows // max(sum(cells.nbytes for _, cells in columns), 1), 1)
    for at in range(0, max(rows, 1), count):
        part = [(path, cells.slice(at, count)) for path, cells in columns]
        yield Chunk(file=source, columns=part, is_array=True, is_episode=is_episode)


def _with_closing_row(columns: list[Column], source: str, context: ReadContext) -> list[Column]:
    """An episode may hold T + 1 observations. Its other columns then gain an empty row, which closes it."""
    lengths = {".".join(path): len(cells) for path, cells in columns}
    if context.tags is None:
        parts = infer_roles({".".join(path): path for path, _ in columns}, context.columns, source)
        steps, ids = lengths[parts["action"][0]], parts.get("episode", [])
        if any(lengths[name] != steps + 1 for name in parts["observation"]):
            return columns
        for name in (parts["reward"][0], *parts["action"]):
            if lengths[name] != steps:
                action = parts["action"][0]
                raise TillerError(f"{source}: {name} has {lengths[name]:,} rows, but {action} has {steps:,}.")
    else:
        sizes = {lengths[name] for name in wanted_columns(columns, context)}
        steps, ids = min(sizes, default=0), [name for name in lengths if is_usual("episode", name)]
        if sizes != {steps, steps + 1}:
            return columns
    return [
        (path, pa.concat_arrays([cells, cells[-1:] if ".".join(path) in ids else pa.nulls(1, cells.type)]))
        if len(cells) == steps
        else (path, cells)
        for path, cells in columns
    ]
