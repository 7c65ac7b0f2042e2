"""Turns the cells of one column into numbers, flags or text, and names any cell that will not turn."""

import contextlib
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io import limits
from tiller.data.io.formats.rllib import is_packed, unpack
from tiller.data.io.table.chunk import make_columns
from tiller.data.io.table.decimal_marks import DecimalMarks, respelled

_NUMBER = "a finite number"
_FLAG = "a flag (0 or 1, true or false, yes or no)"
FLAG_WORDS = ("false", "no", "f", "n", "off", "true", "yes", "t", "y", "on")
_WORDS = pa.array(FLAG_WORDS)
_ON_AND_OFF = ("1([.,]0*)?|true|yes|t|y|on", "0([.,]0*)?|false|no|f|n|off")
_SHORT_TEXT = (pa.string(), pa.string_view())
_LISTS = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)


@dataclass
class Cells:
    array: Any
    name: str
    file: str
    locate: Callable[[int], str]
    marks: DecimalMarks

    def __post_init__(self) -> None:
        if pa.types.is_dictionary(self.array.type):
            self.array = self.array.dictionary.cast(_plain(self.array.type.value_type)).take(self.array.indices)
        if self.array.type in _SHORT_TEXT:
            self.array = self.array.cast(pa.large_string())

    def refuse(self, row: int | np.intp, expected: str) -> NoReturn:
        shown = self._shown(int(row))
        held = f"holds '{shown}'" if shown else "is empty"
        raise TillerError(
            f"{self.file}: column '{self.name}' {held} in {self.locate(int(row))}, where {expected} is needed."
        )

    def require(self, good: Array, expected: str = _NUMBER) -> None:
        if not good.all():
            self.refuse(good.argmin(), expected)

    @property
    def is_text(self) -> bool:
        return self.array.type == pa.large_string()

    def text(self) -> Any:
        """The cells as trimmed text, with null for an empty one."""
        try:
            return _trimmed(self.array.cast(pa.large_string()))
        except pa.ArrowException:
            self.refuse(0, "a single value")

    def numbers(self, *, keep_integers: bool = False, finite: bool = True) -> tuple[Array, Array]:
        """The values (N, ...), and which rows have none: those that are empty, or NaN throughout."""
        array = self.text() if self.is_text else self.array
        absent = array.is_null().to_numpy(zero_copy_only=False)
        if absent.all():
            return np.zeros(len(array), bool), absent
        rows = np.flatnonzero(~absent)
        array, shape = self._unnested(array.drop_null() if absent.any() else array, rows)
        size = len(array) // len(rows)
        if _plain(array.type) == pa.large_string():
            array = self._parsed(array, lambda at: int(rows[at // size]), keep_integers)
        elif pa.types.is_decimal(array.type):
            array = array.cast(pa.float64())
        if array.null_count and finite:
            self.refuse(rows[pc.index(array.is_null(), True).as_py() // size], _NUMBER)
        values = array.to_numpy(zero_copy_only=False)
        if values.dtype.kind not in "biuf":
            self.refuse(rows[0], _NUMBER)
        values = values.reshape(len(rows), *shape)
        if absent.any():
            values, present = np.zeros((len(absent), *shape), values.dtype), values
            values[rows] = present
        if finite and values.dtype.kind == "f" and not np.isfinite(values).all():
            flat = values.reshape(len(values), -1)
            absent = absent | np.isnan(flat).all(1)
            self.require(np.isfinite(flat).all(1) | absent)
            values = np.nan_to_num(values)
        return values, absent

    def scalars(self, excused: Array, expected: str = _NUMBER) -> tuple[Array, Array]:
        """One number a row. Only the rows that are `excused` may lack it."""
        values, absent = self.numbers()
        self.require(~absent | excused, expected)
        if values.size != len(values):
            self.refuse(absent.argmin(), "a single value")
        return values.reshape(-1), absent

    def flags(self, excused: Array) -> Array:
        try:
            values, absent = self.numbers()
        except TillerError:
            values, absent = self._mixed_flags()
        self.require(~absent | excused, _FLAG)
        self.require(((values == 0) | (values == 1)).reshape(len(values), -1).all(1), _FLAG)
        return values.astype(bool)

    def _mixed_flags(self) -> tuple[Array, Array]:
        """Words among zeros and ones, which a column of numbers may not hold."""
        text = pc.utf8_lower(self.text())
        on, off = (pc.match_substring_regex(text, f"^({spellings})$") for spellings in _ON_AND_OFF)
        self.require(pc.or_(on, off).fill_null(True).to_numpy(zero_copy_only=False), _FLAG)
        return on.fill_null(False).to_numpy(zero_copy_only=False), text.is_null().to_numpy(zero_copy_only=False)

    def _unnested(self, array: Any, rows: Array) -> tuple[Any, tuple[int, ...]]:
        """The values within lists, end to end, and the shape that every row shares."""
        if array.type == pa.large_string():
            if is_packed(first := array[0].as_py()):
                unpacked = [unpack(cell, self.file) for cell in array.to_pylist()]
                array = make_columns({self.name: [np.asarray(cell) for cell in unpacked]}, self.file)[0][1]
            elif first.startswith("["):  # As pandas writes a list or an array into a CSV file.
                single = pc.match_substring_regex(array, r"^\[[^\[\]]*\]$").to_numpy(zero_copy_only=False)
                if not single.all():
                    self.refuse(rows[single.argmin()], "a flat list of numbers")
                array = pc.split_pattern_regex(pc.utf8_trim(array, "[] \n"), r"\s*,\s+|\s+,\s*|,|\s+")
        shape = list[int]()
        while isinstance(array, _LISTS):
            limits.require_shallow(len(shape) + 1, f"{self.file}: column '{self.name}'")
            if isinstance(array, pa.FixedSizeListArray) and not array.null_count:
                size = array.type.list_size
            else:
                sizes = pc.list_value_length(array).fill_null(0).to_numpy()
                if not (size := int(sizes[0])) or (sizes != size).any():
                    row = rows[(sizes != size).argmax() // (len(array) // len(rows))]
                    self.refuse(row, f"a list of {size} values, as in {self.locate(rows[0])}," if size else _NUMBER)
            shape.append(size)
            array = array.flatten()
        return array, tuple(shape)

    def _parsed(self, text: Any, row_of: Callable[[int], int], keep_integers: bool) -> Any:
        def describe(at: int) -> str:
            return f"'{text[at].as_py()}' (column '{self.name}', {self.locate(row_of(at))})"

        plain = self.marks.read(text, describe)
        for kind in (pa.int64(), pa.float64())[not keep_integers :]:
            with contextlib.suppress(pa.ArrowInvalid):
                plain[:16].cast(kind)  # A cast that fails is slow, so a few cells go first.
                return plain.cast(kind)
        words = pc.index_in(pc.utf8_lower(text), _WORDS)
        if not words.null_count:
            return pc.greater_equal(words, len(_WORDS) // 2)
        plain = self.marks.read(respelled(text), describe)
        with contextlib.suppress(pa.ArrowInvalid):
            return plain.cast(pa.float64())
        if 2 * words.null_count < len(words):  # In a column of words, a word is not the culprit.
            self.refuse(row_of(pc.index(words.is_null(), True).as_py()), "true or false, as in the other rows,")
        self.refuse(row_of(_first_unreadable(plain)), _NUMBER)

    def _shown(self, row: int) -> str:
        cell = self.array[row].as_py()
        return "" if cell is None else textwrap.shorten(str(cell)[:60], 60, placeholder="")


def parse_together(columns: Sequence[Cells]) -> Array | None:
    """Columns of plain, finite numbers as one array (N, columns), or None. A call for each is slow in a wide table."""
    first, rows = columns[0], len(columns[0].array)
    kind = first.array.type
    if not (first.is_text or pa.types.is_floating(kind) or pa.types.is_integer(kind)):
        return None

    def describe(at: int) -> str:
        cells = columns[at // rows]
        return f"'{cells.array[at % rows]}' (column '{cells.name}', {cells.locate(at % rows)})"

    try:
        joined = pa.concat_arrays([cells.array for cells in columns])
        if first.is_text:
            joined = first.marks.read(_trimmed(joined), describe).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    values = joined.to_numpy(zero_copy_only=False)
    return values.reshape(-1, rows).T if np.isfinite(values).all() else None


def _plain(kind: Any) -> Any:
    """Arrow has three types for text, and they all become one."""
    return pa.large_string() if kind in _SHORT_TEXT else kind


def _trimmed(text: Any) -> Any:
    text = pc.utf8_trim(text, ' \t\0"\N{NO-BREAK SPACE}')
    empty = pc.equal(pc.binary_length(text), 0)
    return pc.if_else(empty, None, text) if empty.true_count else text


def _first_unreadable(text: Any) -> int:
    """Arrow does not say which cell stopped a cast, so this bisects."""
    low, high = 0, len(text)
    while high - low > 1:
        try:
            text[low : (middle := (low + high) // 2)].cast(pa.float64())
            low = middle
        except pa.ArrowInvalid:
            high = middle
    return low
