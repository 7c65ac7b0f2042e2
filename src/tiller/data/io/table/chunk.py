"""A run of a table's rows, as Arrow columns. The reader of each table format gives a stream of these."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io import limits
from tiller.data.io.buffers import native, unmasked
from tiller.data.io.episodes import ReadContext
from tiller.data.io.table.column_roles import bare_name, infer_roles

Column: TypeAlias = tuple[tuple[str, ...], Any]
"""The path to a column through any structs, and its cells as an Arrow array."""

_INTEGER_PICTURES, _PICTURES = (pa.list_(pa.list_(pa.list_(kind))) for kind in (pa.int64(), pa.uint8()))


@dataclass(frozen=True, kw_only=True)
class Chunk:
    file: str
    columns: list[Column]
    is_array: bool = False
    """Whether messages count rows from 0, as code does, or data rows from 1."""
    is_episode: bool = False
    """Whether `file` is known to be one episode."""
    decimal_mark: str | None = None
    """The mark that most often goes with the file's separator. None where a point is sure to be one."""
    record: Mapping[str, Any] | None = None
    """The specs that a conversion wrote into the file."""
    units: Mapping[str, str] = field(default_factory=dict)
    """By column, from a row under the header."""

    @property
    def rows(self) -> int:
        return len(self.columns[0][1]) if self.columns else 0


def peek(chunks: Iterable[Chunk], source: str) -> tuple[Chunk, Iterator[Chunk]]:
    """The first chunk that has rows, or failing that the first, and then all the chunks."""
    chunks, seen = iter(chunks), list[Chunk]()
    for chunk in chunks:
        seen.append(chunk)
        if chunk.rows:
            return chunk, itertools.chain(seen, chunks)
    if not seen:
        raise TillerError(f"{source} is empty.")
    return seen[0], iter(seen)


def make_columns(named: Mapping[Any, Any], file: str, path: tuple[str, ...] = ()) -> list[Column]:
    """Columns from arrays, lists and dicts of them. Each field of a struct becomes a column of its own."""
    limits.require_shallow(len(path), file)
    columns = list[Column]()
    for name, values in named.items():
        columns += _flatten((*path, str(name).strip()), values, file)
        limits.require_few_columns(len(columns), file)
    return columns


def from_records(records: Sequence[Mapping[Any, Any]], file: str, path: tuple[str, ...] = ()) -> list[Column]:
    """Columns from one dict a row."""
    keys = dict.fromkeys(itertools.chain.from_iterable(records))
    limits.require_few_columns(len(keys), file)
    return make_columns({key: [record.get(key) for record in records] for key in keys}, file, path)


def require_equal_lengths(columns: list[Column], context: ReadContext, file: str) -> list[Column]:
    """The columns with a row for each step. Others, such as a total for each episode, must play no part."""
    lengths = {".".join(path): len(cells) for path, cells in columns}
    if context.tags is None:
        parts = infer_roles({".".join(path): path for path, _ in columns}, context.columns, file)
        needed = [parts["action"][0], *itertools.chain.from_iterable(parts.values())]
    elif not (needed := wanted_columns(columns, context) or sorted(lengths, key=lengths.__getitem__)[-1:]):
        raise TillerError(f"{file} holds no columns.")
    for name in needed:
        if lengths[name] != (rows := lengths[needed[0]]):
            raise TillerError(f"{file}: {name} has {lengths[name]:,} rows, but {needed[0]} has {rows:,}.")
    context.leave_out(name for name in lengths if lengths[name] != rows)
    return [(path, cells) for path, cells in columns if len(cells) == rows]


def wanted_columns(columns: list[Column], context: ReadContext) -> list[str]:
    wanted = set(map(bare_name, context.tags or ()))
    return [name for name in (".".join(path) for path, _ in columns) if bare_name(name) in wanted]


def from_numpy(values: Array) -> Any:
    """An array of numbers (N, ...) as nested lists, without a copy."""
    array = pa.array(native(values).reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.FixedSizeListArray.from_arrays(array, size)
    return array


def _flatten(path: tuple[str, ...], values: Any, file: str) -> Iterator[Column]:
    values = unmasked(values)
    if isinstance(values, Mapping):
        yield from make_columns(values, file, path)
    elif isinstance(values, pa.ChunkedArray):
        yield from _flatten(path, values.combine_chunks(), file)
    elif isinstance(values, pa.StructArray):
        yield from make_columns(dict(zip(values.type.names, values.flatten(), strict=True)), file, path)
    elif isinstance(values, pa.Array):
        yield path, values
    elif not isinstance(values, list | tuple) and not np.ndim(values):
        return  # One value for the whole log, such as its name.
    elif not isinstance(values, list | tuple) and (values := np.asarray(values)).dtype.kind in "biufM" and values.size:
        yield path, from_numpy(values)
    elif any(issubclass(kind, Mapping) for kind in set(map(type, values))):
        yield from from_records([cell if isinstance(cell, Mapping) else {} for cell in values], file, path)
    else:
        yield path, _from_python(values.tolist() if isinstance(values, np.ndarray) else values, file)


def _from_python(cells: Sequence[Any], file: str) -> Any:
    if len(cells) and isinstance(cells[0], np.ndarray):
        with contextlib.suppress(ValueError):
            if (stacked := np.stack(cells)).dtype.kind in "biuf" and stacked.size:
                return from_numpy(stacked)
        cells = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
    try:
        array = pa.array(cells)
    except (pa.ArrowException, OverflowError, UnicodeError):
        # Cells of mixed types go on as text, so that the one which does not belong can be named.
        try:
            return pa.array([None if cell is None else str(cell).encode(errors="replace") for cell in cells], "string")
        except RecursionError:
            raise TillerError(f"{file} is nested over {limits.NESTING} levels deep, which is the limit.") from None
    if array.type == _INTEGER_PICTURES:  # JSON has no bytes.
        with contextlib.suppress(pa.ArrowInvalid):
            return array.cast(_PICTURES)
    return array
