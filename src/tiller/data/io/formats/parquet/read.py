"""Parquet tables."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tiller.core.errors import TillerError
from tiller.data.io import limits
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import File
from tiller.data.io.table.chunk import Chunk, make_columns
from tiller.data.spec_matching import recorded_specs

_BATCH_VALUES = 2**21


def read_parquet(file: File, context: ReadContext) -> Iterator[Chunk]:
    try:
        with open_parquet(file.path, file.name) as (table, values):
            if record := json.loads((table.schema_arrow.metadata or {}).get(b"tiller", "null")):
                recorded_specs(record)  # If it is damaged, this is the place to say so.
            rows = max(_BATCH_VALUES * table.metadata.num_rows // max(values, 1), 1)
            batches = table.iter_batches(rows, use_threads=False) if values else [table.schema_arrow.empty_table()]
            for batch in batches:
                named = zip(batch.schema.names, batch.columns, strict=True)
                columns = [column for name, cells in named for column in make_columns({name: cells}, file.name)]
                yield Chunk(file=file.name, columns=columns, record=record)
    except TillerError:
        raise
    except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
        raise TillerError(f"{file.name} cannot be read as Parquet: {error}") from None


def is_converted(file: File) -> bool:
    """Whether `convert` wrote it. Damage is left for `read_parquet` to report."""
    with contextlib.suppress(OSError, pa.ArrowException):
        return b"tiller" in (pq.read_schema(file.path).metadata or {})
    return False


@contextlib.contextmanager
def open_parquet(path: Path, name: str) -> Iterator[tuple[Any, int]]:
    """The file, once its declared size has been checked, and how many values it holds."""
    with pa.OSFile(str(path)) as stream:
        table = pq.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
        about = table.metadata
        limits.require_few_columns(about.num_columns, name)
        groups = [about.row_group(at) for at in range(about.num_row_groups)]
        values = sum(group.column(at).num_values for group in groups for at in range(about.num_columns))
        limits.require_credible(max(values, sum(group.total_byte_size for group in groups)), stream.size(), name)
        yield table, values
