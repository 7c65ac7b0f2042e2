"""Where a log's large arrays go while it is read: into memory, or for a conversion into mapped scratch files."""

import io
import math
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tiller.core.errors import TillerError
from tiller.core.trees import Array

Rows: TypeAlias = Any
"""An array, or something that gives one when it is sliced, such as an HDF5 dataset."""

_CHUNK_BYTES = 4 * 2**20
_ALIGNED_CHUNK_BYTES = 128 * 2**20


def row_bytes(values: Rows) -> int:
    return max(math.prod(values.shape[1:]) * values.dtype.itemsize, 1)


def chunk_slices(*columns: Rows) -> Iterator[slice]:
    """Slices that cover columns of equal length, a few megabytes at a time."""
    widest, rows = max(columns, key=row_bytes), len(columns[0])
    count = max(_CHUNK_BYTES // sum(map(row_bytes, columns)), 1)
    if chunks := getattr(widest, "chunks", None):  # HDF5 inflates a whole chunk to read any part of it.
        count = min(count + -count % chunks[0], max(_ALIGNED_CHUNK_BYTES // row_bytes(widest), 1))
    return (slice(at, min(at + count, rows)) for at in range(0, rows, count))


def native(values: npt.ArrayLike) -> Array:
    """In C order and this machine's byte order, as sampling needs."""
    array = np.asarray(unmasked(values))
    dtype = np.dtype(np.float64) if array.dtype == np.longdouble else array.dtype  # Torch and Arrow have no wider one.
    return np.ascontiguousarray(array, dtype.newbyteorder("="))


def unmasked(values: Any) -> Any:
    """With NaN for masked numbers, since `np.asarray` would uncover whatever lies beneath the mask."""
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "biuf" and np.ma.is_masked(values):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return values


class Allocator:
    """Memory, or with a `folder` the disk that it is on. A log that cannot fit is refused."""

    def __init__(self, source: str, folder: Path | None = None) -> None:
        self.source, self.folder, self._used = source, folder, 0
        self._capacity: float = math.inf
        if folder:
            self._capacity = shutil.disk_usage(folder).free
        elif hasattr(os, "sysconf"):
            self._capacity = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def require(self, size: int) -> None:
        if self._used + size <= self._capacity:
            return
        needs = f"{self.source} needs {(self._used + size) / 1e9:,.1f} GB or more"
        if self.folder:
            raise TillerError(f"{needs}, and the disk has {self._capacity / 1e9:,.1f} GB free.")
        raise TillerError(
            f"{needs}, and this machine has {self._capacity / 1e9:,.1f} GB of memory. Make a store, which is read in"
            " place: tiller convert PATH --to NAME.tiller"
        )

    def take(self, size: int) -> None:
        self.require(size)
        self._used += size

    def join(self, blocks: Iterable[Array]) -> Array:
        array = GrowableArray(self)
        for block in blocks:
            array.append(block)
        return array.finish()

    def hold(self, values: Rows) -> Array:
        """`values` as an array, which is not copied if it already is one."""
        if isinstance(values, np.ndarray) or not self.folder:
            return native(values)
        return self.join(values[span] for span in chunk_slices(values))


class GrowableArray:
    """An array that grows at its end, without ever being held twice."""

    def __init__(self, allocator: Allocator) -> None:
        self._allocator, self.rows = allocator, 0
        self._empty: Array | None = None
        self._sink: IO[bytes]

    def append(self, block: Array) -> None:
        """Add rows of the same shape as before. A wider dtype widens the earlier rows too."""
        block = native(block)
        if self._empty is None:
            self._begin(block, block.dtype)
        elif (dtype := np.result_type(self._empty, block)) != self._empty.dtype:
            earlier = self.finish()
            self._begin(earlier, dtype)
            for span in chunk_slices(earlier):
                self.append(earlier[span])
        assert self._empty is not None and block.shape[1:] == self._empty.shape[1:]
        block = block.astype(self._empty.dtype, copy=False)
        self._allocator.take(block.nbytes)
        self._sink.write(block.reshape(-1).data)
        self.rows += len(block)

    def finish(self) -> Array:
        assert self._empty is not None
        dtype, shape = self._empty.dtype, (self.rows, *self._empty.shape[1:])
        if isinstance(self._sink, io.BytesIO):
            return np.frombuffer(self._sink.getbuffer(), dtype).reshape(shape)
        with self._sink as file:
            file.flush()
            return np.asarray(np.memmap(file, dtype, "r", shape=shape))

    def _begin(self, like: Array, dtype: np.dtype[Any]) -> None:
        self._empty, self.rows, folder = np.empty((0, *like.shape[1:]), dtype), 0, self._allocator.folder
        self._sink = tempfile.TemporaryFile(dir=folder) if folder else io.BytesIO()  # noqa: SIM115
