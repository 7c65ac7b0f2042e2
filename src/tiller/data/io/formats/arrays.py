"""Logs held as named arrays: NPZ files, pickles, and arrays or data frames from Python."""

import contextlib
import fnmatch
import zipfile
from collections.abc import Iterator, Mapping, Sequence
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
            if (name := member.removesuffix(".npy")) == "infos":  # It is pickled, and never needed.
                context.leave_out([name])
            else:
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
        yield from table_chunks(_columns(log, source, context), source, context)
    elif (hasattr(log, "__arrow_c_stream__") or hasattr(log, "reset_index")) and not hasattr(log, "dtype"):
        yield from table_chunks(_frame_columns(log, source), source, context)
    elif not isinstance(log, list | tuple) or not all(isinstance(each, Mapping) for each in log):
        raise TillerError(
            f"{source} is of type {type(log).__name__}, but a log is a path, a data frame, a dict of arrays, or a list"
            " of dicts."
        )
    elif log and _are_steps(log, context):
        yield from table_chunks(from_records(log, source), source, context)
    else:
        for number, episode in enumerate(log):
            name = f"{source}, episode {number}"
            columns = _columns(_flags_by_step(episode, context), name, context)
            yield from table_chunks(columns, name, context, is_episode=True)


def _columns(arrays: Mapping[Any, Any], source: str, context: ReadContext) -> list[Column]:
    """A single value, such as the log's name, makes no column."""
    columns = make_columns(arrays, source)
    held = {path[:depth] for path, _ in columns for depth in range(1, len(path) + 1)}
    context.leave_out(".".join(path) for path in _paths(arrays) if path not in held)
    return columns


def _paths(arrays: Mapping[Any, Any], root: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for key, value in arrays.items():
        path = (*root, str(key).strip())
        yield from _paths(value, path) if isinstance(value, Mapping) else [path]


def _are_steps(records: Sequence[Mapping[Any, Any]], context: ReadContext) -> bool:
    """Whether each record is a step, and not an episode."""
    if context.columns.layout == "episodes":
        return False
    if rewards := [value for key, value in records[0].items() if names_reward(str(key), context.columns)]:
        return not all(map(np.ndim, rewards))
    if context.tags is not None:
        return not any(map(np.ndim, records[0].values()))
    # With no reward to go by, an episode shows in the lengths of its actions.
    shapes = {np.shape(_action(record, context)) for record in records}
    if len(shape := max(shapes)) != 1 or len(shapes) > 1:
        return not shape
    seen = [value for key, value in records[0].items() if is_usual("observation", str(key))]
    return not any(np.ndim(each) > 1 and len(each) - shape[0] in (0, 1) for each in seen)


def _action(record: Mapping[Any, Any], context: ReadContext) -> Any:
    given = [pattern.lower() for pattern in context.columns.action]
    for key, value in record.items():
        name = str(key).lower()
        if any(fnmatch.fnmatchcase(name, each) for each in given) if given else is_usual("action", name):
            return value
    return None


def _flags_by_step(episode: Mapping[Any, Any], context: ReadContext) -> Mapping[Any, Any]:
    """A single true or false for a whole episode, such as `terminated`, is a flag on its last step."""
    rewards = (np.size(episode[key]) for key in episode if names_reward(str(key), context.columns))
    if (steps := next(rewards, None)) is None:
        steps = next(iter(np.shape(_action(episode, context))), 0)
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
    context.leave_out(name for name in arrays if name not in (*wanted, "acts", "indices"))
    if "rews" not in arrays:
        del wanted["rews"]
    for name, rows in wanted.items():
        if (held := len(arrays.get(name, ()))) != rows:
            raise TillerError(f"{source}: {name} has {held:,} rows, but acts and indices call for {rows:,}.")
    for number, (start, end) in enumerate(zip(starts, [*starts[1:], steps], strict=True)):
        if not 0 <= start < end <= steps:
            raise TillerError(f"{source}: indices must rise, and stay within the {steps:,} rows of acts.")
        episode = {name: arrays[name][start:end] for name in ("acts", "rews") if name in arrays}
        episode["obs"] = arrays["obs"][start + number : end + number + 1]
        yield episode | {flag: bool(arrays["terminal"][number])}


def _frame_columns(frame: Any, source: str) -> list[Column]:
    if not hasattr(frame, "reset_index"):
        table = pa.table(frame)
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        # pandas goes a column at a time, since one of mixed types would stop the rest.
        if frame.index.names == [None] and frame.index.dtype.kind == "M" and "index" not in frame.columns:
            frame = frame.rename_axis("index")  # Its dates may show that the rows are newest first.
        index = [name for name in frame.index.names if name is not None and name not in frame.columns]
        named = [(name, _from_pandas(cells)) for name, cells in (frame.reset_index(index) if index else frame).items()]
    return [column for name, cells in named for column in make_columns({name: cells}, source)]


def _from_pandas(series: Any) -> Any:
    try:
        return pa.array(series)
    except (pa.ArrowException, OverflowError):
        return series.tolist()


def table_chunks(columns: list[Column], source: str, context: ReadContext, is_episode: bool = False) -> Iterator[Chunk]:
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
        for name in (*parts.get("reward", ()), *parts["action"]):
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
