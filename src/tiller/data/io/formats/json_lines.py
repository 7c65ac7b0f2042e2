"""JSON lines, where a line is one step or one of RLlib's batches of steps."""

import json
from collections.abc import Iterator
from typing import Any

from tiller.core.errors import TillerError
from tiller.data.io import limits
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import File
from tiller.data.io.formats.rllib import batch_columns, is_batch
from tiller.data.io.table.chunk import Chunk, from_records, make_columns, require_equal_lengths

_CHUNK_CHARACTERS = 2**21


def read_json_lines(file: File, context: ReadContext) -> Iterator[Chunk]:
    steps, size = list[dict[str, Any]](), 0
    for place, length, record in _records(file):
        if not (batch := is_batch(record)):
            steps.append(record)
            size += length
        if steps and (batch or size > _CHUNK_CHARACTERS):
            yield Chunk(file=file.name, columns=from_records(steps, file.name))
            steps, size = [], 0
        if batch:
            columns = make_columns(batch_columns(record, place, context), place)
            yield Chunk(file=file.name, columns=require_equal_lengths(columns, context, place))
    if steps:
        yield Chunk(file=file.name, columns=from_records(steps, file.name))


def _records(file: File) -> Iterator[tuple[str, int, dict[str, Any]]]:
    place = file.name
    try:
        with file.path.open(encoding="utf-8-sig") as text:
            for number, line in enumerate(iter(lambda: text.readline(limits.JSON_LINE_BYTES), ""), 1):
                place = f"{file.name}, line {number}"
                if len(line) == limits.JSON_LINE_BYTES:
                    raise TillerError(f"{place} is over {limits.JSON_LINE_BYTES // 2**20} MiB, which is the limit.")
                if line.isspace():
                    continue
                if not isinstance(record := json.loads(line), dict):
                    raise TillerError(f"{place} is not a JSON object. Write one object a line, with no array around.")
                yield place, len(line), record
    except UnicodeDecodeError:
        raise TillerError(f"{file.name} is not UTF-8 text.") from None
    except RecursionError:
        raise TillerError(f"{place} is nested over {limits.NESTING} levels deep, which is the limit.") from None
    except json.JSONDecodeError as error:
        raise TillerError(
            f"{place} is not JSON: {error.msg} at character {error.pos + 1}. Each line must be one whole object."
        ) from None
    except TillerError:
        raise
    except ValueError:  # Python refuses to parse an integer of thousands of digits.
        raise TillerError(f"{place} holds a number that is too long to read.") from None
