"""The cells of a plant's export as numbers. A cell that holds none is marked, where a plain log would be refused."""

import contextlib
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io import limits
from tiller.data.io.table.decimal_marks import respelled
from tiller.data.io.table.episode_ids import MISSING
from tiller.data.io.table.parse_values import Cells
from tiller.data.io.table.words import FAULT
from tiller.tasks.expressions import fold

EMPTY, BAD = np.nan, np.inf
"""An empty cell may only mean that nothing was recorded. A bad one says that the reading failed."""

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_SWITCHES = {"0": "off|false|no|closed|stopped", "1": "on|true|yes|open|running"}


def as_numbers(cells: Cells) -> Array:
    """(N, ...), with `EMPTY` and `BAD`."""
    if cells.is_text and not _holds_arrays(cells):
        values = _parse(cells)
    else:
        found, absent = cells.numbers(finite=False)
        values = found.astype(np.float64)
        values[absent] = EMPTY
    values[np.isinf(values)] = BAD
    return values


def as_codes(cells: Cells, codes: dict[str, float]) -> Array:
    """A number for each word, which `codes` keeps."""
    coded, numbers = cells.text().dictionary_encode(), []
    for word in map(fold, coded.dictionary.to_pylist()):
        is_fault = word not in codes and (MISSING.fullmatch(word) or FAULT.fullmatch(word))
        numbers.append(BAD if is_fault else codes.setdefault(word, len(codes)))
        if len(codes) > limits.LABELS:
            raise TillerError(f"{cells.file}: column '{cells.name}' has over {limits.LABELS:,} words, the limit.")
    return np.array([*numbers, EMPTY])[coded.indices.fill_null(len(numbers)).to_numpy()]


def _holds_arrays(cells: Cells) -> bool:
    first = cells.array[:1].to_pylist()
    return bool(first and first[0] and re.match(r"\[\s*[-+.\d]|BCJNG", first[0]))


def _parse(cells: Cells) -> Array:
    """Cells that end in a digit are tried all at once. Only the few others are looked at closely."""
    text, values = cells.array, np.full(len(cells.array), EMPTY)
    ends = np.frombuffer(text.buffers()[1], np.int64)[text.offset : text.offset + len(text) + 1]
    content = np.frombuffer(text.buffers()[2] or b" ", np.uint8)
    filled = (ends[1:] > ends[:-1]) & text.is_valid().to_numpy(zero_copy_only=False)
    rest, last = filled, content[np.maximum(ends[1:] - 1, 0)]
    with contextlib.suppress(pa.ArrowInvalid):
        plain = filled & (last >= ord("0")) & (last <= ord("9"))
        values[plain] = _cast(_with_points(cells, text if plain.all() else text.filter(plain), np.flatnonzero(plain)))
        rest = filled & ~plain
    if len(rows := np.flatnonzero(rest)):
        trimmed = _with_points(cells, respelled(pc.utf8_trim(text.take(rows), ' \t\0"\N{NO-BREAK SPACE}')), rows)
        # Among other numbers, a word such as "Open" is a fault, and does not mean 1.
        numbers = trimmed.filter(pc.match_substring_regex(trimmed, _NUMBER))
        is_switch = np.isin(values[~np.isnan(values)], (0, 1)).all()
        is_switch &= pc.match_substring_regex(numbers, r"^[01](\.0*)?$").false_count == 0
        for digit, words in _SWITCHES.items() if is_switch else ():
            trimmed = pc.replace_substring_regex(trimmed, f"(?i)^({words})$", digit)
        readable = pc.match_substring_regex(trimmed, _NUMBER).to_numpy(zero_copy_only=False)
        values[rows] = np.where(pc.binary_length(trimmed).to_numpy() > 0, BAD, EMPTY)
        values[rows[readable]] = _cast(trimmed.filter(readable))
    return values


def _cast(text: Any) -> Array:
    return text.cast(pa.float64()).to_numpy()


def _with_points(cells: Cells, text: Any, rows: Array) -> Any:
    def describe(at: int) -> str:
        return f"'{text[at].as_py()}' (column '{cells.name}', {cells.locate(int(rows[at]))})"

    return cells.marks.read(text, describe)
