"""The rows of a text table that are no data: blank rows, comments, footers, totals, and the header when it repeats."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiller.core.errors import TillerError
from tiller.core.messages import counted, listed
from tiller.data.io.table.episode_ids import MISSING
from tiller.data.io.table.header import Header

# Both Python and Arrow use these patterns.
_CALENDAR = "mon|tue|wed|thu|fri|sat|sun|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_VALUE = rf"(?i)^\W*(({_CALENDAR})[a-z]*\W+)*\d"
_TOTAL = r"(grand |sub-?)?totals?|sum|summe|gesamt|average|avg|mean|mittelwert"
_STATISTIC = rf"{_TOTAL}|median|min(imum)?|max(imum)?|std|st\.? ?dev|count"
_REMARK = rf"(?i)^(#( |#|$)|#[a-z]+ |\W*\d+ (rows?|records?|lines?)\b|\S+ ({_TOTAL})$)"
_IS_TOTAL = re.compile(rf"\s*({_TOTAL}):?\s*", re.IGNORECASE)
_MOST_TOTALS = 20


class ExtraRows:
    """A row is judged by its first cell that is not empty, against what that column holds in the first rows."""

    def __init__(self, header: Header, file: str, keep_totals: bool) -> None:
        self._header, self._file, self._keep_totals = header, file, keep_totals
        self._headings = [_folded(row) for row in (header.names, *header.units_rows)]
        self._names = set(self._headings[0]) - {""}
        self._leads = pa.array([next(filter(None, row), "") for row in self._headings], pa.large_string())
        self._count, self._examples = 0, dict[str, None]()

    def without(self, batch: Any) -> Any:
        extra, rows = np.zeros(len(batch), bool), np.arange(len(batch))
        for at in range(batch.num_columns):
            leads = pc.utf8_trim(batch[at].take(rows) if at else batch[at], ' \t"\ufeff')
            empty = _mask(pc.equal(pc.binary_length(leads), 0))
            for row in rows[~empty & self._may_be_extra(leads, at, batch, rows)] if not empty.all() else ():
                extra[row] = self.takes([column[row].as_py() for column in batch.columns])
            if not len(rows := rows[empty]):
                break
        extra[rows] = True
        for row in np.flatnonzero(~extra)[::-1][:_MOST_TOTALS]:
            cells = [column[row].as_py() for column in batch.columns]
            labelled = (at for at, cell in enumerate(cells) if _IS_TOTAL.fullmatch(cell))
            is_total = any(pc.equal(batch[at], cells[at]).true_count == 1 for at in labelled)
            if not self.takes(cells, is_last=True, is_total=is_total):
                break
            extra[row] = True
        return batch.filter(pa.array(~extra)) if extra.any() else batch

    def takes(self, row: Sequence[str], *, is_last: bool = False, is_total: bool = False) -> bool:
        """Whether the row is no data. With `is_total`, it has a label such as Total, which no other row has."""
        cells = _folded(row)
        if not any(cells):
            return True
        if self._keep_totals or not (is_total or self._is_extra(cells, is_last)):
            return False
        self._count += 1
        if len(self._examples) < 4:
            self._examples[repr(", ".join(filter(None, map(str.strip, row)))[:50])] = None
        return True

    def notes(self) -> list[str]:
        note = (
            f"In {self._file}, {counted(self._count, 'row')} of totals, remarks or repeated headings"
            f" {'is' if self._count == 1 else 'are'} left out: {listed(self._examples, 3)}. To read such rows as data,"
            " add --columns.keep-totals."
        )
        return [note] * bool(self._count)

    def _may_be_extra(self, leads: Any, at: int, batch: Any, rows: Any) -> Any:
        if self._holds_values(at):
            if pc.ascii_is_decimal(leads).true_count == len(leads):
                return np.zeros(len(leads), bool)
            lettered = _mask(pc.match_substring_regex(leads, r"[#`]|[a-zA-Z]{3}"))
            named = ~_mask(pc.match_substring_regex(leads, _VALUE))
            return named | (lettered & _mask(pc.match_substring_regex(leads, _REMARK)) if lettered.any() else False)
        coded = pc.utf8_lower(leads).dictionary_encode()
        words = coded.dictionary
        odd = _mask(pc.match_substring_regex(words, _REMARK)) | _mask(pc.is_in(words, self._leads))
        odd |= np.array([word in self._names for word in words.to_pylist()])
        bare = [_mask(pc.equal(pc.binary_length(batch[each].take(rows)), 0)) for each in (-1, -2)[: batch.num_columns]]
        return odd[coded.indices.to_numpy()] | np.all(bare, 0)

    def _is_extra(self, cells: list[str], is_last: bool) -> bool:
        filled, width = list(filter(None, cells)), len(self._header.names)
        if any(filled == list(filter(None, heading)) for heading in self._headings):
            return True
        if len(self._names.intersection(filled)) > max(len(filled) / 2, 1) and not any(map(_is_value, filled)):
            raise TillerError(
                f"{self._file} has a second header, with other columns or another order: {listed(filled)}. Save each"
                " table in a file of its own."
            )
        at, lead = cells.index(filled[0]), filled[0].rstrip(":")
        if MISSING.fullmatch(lead):
            return False
        if len(filled) == 1 and width > 2 and not _is_value(lead):
            return True
        if not self._holds_values(at):
            return len(filled) < width and (lead[:1] == "#" or not any(map(_is_value, filled)))
        if re.fullmatch(rf"({_STATISTIC if is_last else _TOTAL})( \w+)?", lead) or re.match(_REMARK, lead):
            return True
        return not _is_value(lead) and len(filled) <= min(2, width / 2)  # As in "Exported by, Kim".

    def _holds_values(self, at: int) -> bool:
        return any(_is_value(row[at]) for row in self._header.first_rows if at < len(row))


def _is_value(cell: str) -> bool:
    return bool(re.match(_VALUE, cell)) and not re.match(_REMARK, cell)


def _folded(row: Sequence[str]) -> list[str]:
    return [" ".join(cell.strip(' "\ufeff').lower().split()) for cell in row]


def _mask(flags: Any) -> Any:
    return flags.to_numpy(zero_copy_only=False)
