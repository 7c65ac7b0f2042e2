"""A time column: numbers, or dates in any usual spelling."""

import contextlib
import dataclasses
import datetime
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.table.parse_values import Cells

_EXPECTED = "a number or a date (such as 2024-01-31 09:30)"
_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?\d*[.,]?\d*([eE][-+]?\d+)?")
_MOMENT = (
    r"^(?P<day>.*?)(?:(?:^|[\st,_]+)(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?P<half>[ap]m)?\s*(?P<zone>[a-z]{1,4})?\s*"
    r"(?:(?P<sign>[-+])(?P<hours_east>\d\d?):?(?P<minutes_east>\d\d)?)?)?$"
)
# Rarer spellings, each with the usual one that it is rewritten to.
_RESPELLINGS = {
    r"^(\d{4})(\d\d)(\d\d)[t_ -]?(\d\d):?(\d\d):?(\d\d)": r"\1-\2-\3 \4:\5:\6",
    r"^(\d{4})(\d\d)(\d\d)(\d\d)(\d\d)$": r"\1-\2-\3 \4:\5",
    r"^(\d+[-./]\d+[-./]\d+)[t_ -](\d\d)[-._](\d\d)[-._](\d\d)": r"\1 \2:\3:\4",
    r"^([a-z][a-z, ]+\d\d?) (\d\d?:[\d:.]+(?: [a-z]+)?) (\d{4})$": r"\1 \3 \2",
}
# Where a name is shared, as CST is, the choice shifts all of a log's times alike.
_ZONES: dict[float, str] = {-9: "akst", -8: "pst akdt", -7: "mst pdt", -6: "cst mdt", -5: "est cdt", -4: "edt ast"}
_ZONES |= {-3: "adt brt", 0: "z utc gmt wet", 1: "cet mez bst west", 2: "cest mesz eet sast", 3: "eest msk", 5.5: "ist"}
_ZONES |= {8: "sgt hkt awst", 9: "jst kst", 9.5: "acst", 10: "aest", 10.5: "acdt", 11: "aedt", 12: "nzst", 13: "nzdt"}
_HOURS_EAST = {zone: hours for hours, zones in _ZONES.items() for zone in zones.split()}
_COMPACT = re.compile(r"(19|20)\d\d[01]\d[0-3]\d[0-2]\d[0-5]\d([0-5]\d)?")
_CLEAR = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y")
_ORDERS = {"day-first": ("%d %m %Y", "%d %m %y"), "month-first": ("%m %d %Y", "%m %d %y"), "year-first": ("%y %m %d",)}
_PASSED_OVER = re.compile(r"(mon|tue|wed|thu|fri|sat|sun)[a-z]*|st|nd|rd|th|of|at")
_EPOCH = datetime.datetime(1970, 1, 1)


class Clock:
    """Gathers a column's times. A date such as 01/02/2024 stays open until the whole column has been seen."""

    def __init__(self, order: str | None) -> None:
        self._seconds, self._codes = list[Array](), list[Array]()
        self._days: dict[str, list[float]] = {order: [0.0] for order in ([order] if order else _ORDERS)}
        self._known: dict[str, int] = {"": 0}
        self._numeric: bool | None = None
        self.has_no_days = False
        """Whether these are times of day, which start again at midnight."""
        self.is_local = False
        """Whether these are dates that name no zone and no offset."""
        self.is_zoned, self.has_dates = False, False
        self.open_date = ""
        """A date that can be read in more than one way, and its place."""
        self.dropped = list[int]()
        """Rows that turned out to be no data."""

    def add(self, cells: Cells, excused: Array) -> None:
        codes = np.zeros(len(excused), np.int32)
        if pa.types.is_integer(cells.array.type) and _COMPACT.fullmatch(str(pc.min(cells.array))):
            cells = dataclasses.replace(cells, array=cells.text())
        kind = cells.array.type
        if cells.is_text or pa.types.is_time(kind):
            text = cells.text()
            if self._numeric is None and len(present := text.drop_null()):
                self._numeric = bool(_NUMBER.fullmatch(first := present[0].as_py())) and not _COMPACT.fullmatch(first)
        if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind):
            seconds = _in_seconds(cells.array)
            self.has_dates = not pa.types.is_duration(kind)
            self.is_local |= pa.types.is_timestamp(kind) and not kind.tz
            self.is_zoned |= pa.types.is_timestamp(kind) and bool(kind.tz)
        elif self._numeric is False and (cells.is_text or pa.types.is_time(kind)):
            seconds = self._dates(cells, text, codes)
        else:
            values, absent = cells.scalars(excused, _EXPECTED)
            seconds = np.where(absent, np.nan, values.astype(np.float64))
        cells.require(~np.isnan(seconds) | excused, _EXPECTED)
        self._seconds.append(seconds)
        self._codes.append(codes)

    def readings(self) -> Iterator[Array]:
        """The times, once for each different way to read all the dates. NaN stands for an empty cell."""
        seconds, codes = np.concatenate(self._seconds), np.concatenate(self._codes)
        self._seconds, self._codes = [], []
        if self.dropped:
            seconds, codes = np.delete(seconds, self.dropped), np.delete(codes, self.dropped)
        for days in dict.fromkeys(map(tuple, self._days.values())):
            yield seconds + np.array(days)[codes] if len(days) > 1 else seconds

    def _dates(self, cells: Cells, text: Any, codes: Array) -> Array:
        for zone in (None, "UTC"):
            with contextlib.suppress(pa.ArrowInvalid):
                text[:16].cast(pa.timestamp("us", zone))  # A cast that fails is slow, so a few cells go first.
                seconds = _in_seconds(text.cast(pa.timestamp("us", zone)))
                self.has_dates, self.is_local = True, self.is_local or zone is None
                self.is_zoned |= zone is not None
                return seconds
        absent = text.is_null().to_numpy(zero_copy_only=False)
        text = pc.utf8_lower(pc.replace_substring_regex(text.fill_null("0:00"), r"\s", " "))
        for spelling, usual in _RESPELLINGS.items():
            if pc.match_substring_regex(text, spelling).true_count:
                text = pc.replace_substring_regex(text, spelling, usual)
        found = pc.extract_regex(text, _MOMENT)

        def number(name: str) -> Array:
            digits = pc.replace_substring(pc.utf8_lpad(found.field(name), 1, "0"), ",", ".")
            return digits.cast(pa.float64()).to_numpy()

        def says(name: str, word: str) -> Array:
            return pc.equal(found.field(name), word).to_numpy(zero_copy_only=False)

        days = found.field("day").dictionary_encode()
        which = days.indices.to_numpy()
        _, first_rows = np.unique(which, return_index=True)
        known = [self._code(day, cells, row) for day, row in zip(days.dictionary.to_pylist(), first_rows, strict=True)]
        codes[:] = np.array(known)[which]
        self.has_no_days |= bool(((codes == 0) & ~absent).any())
        hour = np.where(says("half", ""), number("hour"), number("hour") % 12 + 12 * says("half", "pm"))
        east = np.where(says("sign", "-"), -1, 1) * (60 * number("hours_east") + number("minutes_east"))
        zones = found.field("zone").dictionary_encode()
        hours = np.array([_HOURS_EAST.get(zone or "utc", np.nan) for zone in zones.dictionary.to_pylist()])
        east = east + 60 * np.where(says("sign", ""), hours[zones.indices.to_numpy()], 0)
        self.has_dates |= bool(codes.any())
        unzoned = (says("zone", "") & says("sign", ""))[codes > 0]
        self.is_local, self.is_zoned = self.is_local or bool(unzoned.any()), self.is_zoned or not unzoned.all()
        return np.where(absent, np.nan, 3600 * hour + 60 * (number("minute") - east) + number("second"))

    def _code(self, day: str, cells: Cells, row: int) -> int:
        if day not in self._known:
            starts = {order: start for order in self._days if (start := _midnight(day, order)) is not None}
            if not starts:
                cells.refuse(row, f"{_EXPECTED}, with day and month in one order throughout,")
            if len(set(starts.values())) > 1 and not self.open_date:
                self.open_date = f"{cells.file}: column '{cells.name}' holds '{day}' in {cells.locate(row)}"
            self._known[day] = len(self._known)
            self._days = {order: self._days[order] for order in starts}
            for order, start in starts.items():
                self._days[order].append(start)
        return self._known[day]

    def refuse_open_date(self, option: str = "--columns.dates") -> TillerError:
        return TillerError(
            f"{self.open_date}, and the order of the rows depends on how such dates are read. Say which with"
            f" {option} {' or '.join(self._days)}."
        )


def joined_times(columns: Sequence[Cells]) -> Cells:
    """A date, or a year, a month and a day. Then a time of day, or an hour and any minute and second. All as one."""
    if len(columns) == 1:
        return columns[0]

    def join(parts: Sequence[Any], separator: str) -> Any:
        return pc.binary_join_element_wise(*parts, pa.scalar(separator, pa.large_string()))

    # A spreadsheet may have given each date a time of midnight, and each whole number a decimal.
    parts = [pc.replace_substring_regex(each.text(), r"^(\d+)[.,]0$", r"\1") for each in columns]
    count = 3 if pc.match_substring_regex(parts[0], r"^\d{4}$").true_count else 1
    joined = pc.replace_substring_regex(join(parts[:count], "-"), r"[ T]0?0:00(:00(\.0+)?)?$", "")
    if clock := [pc.utf8_lpad(part, 2, "0") for part in parts[count:]]:
        joined = join([joined, pc.replace_substring_regex(join(clock, ":"), r"^(\d\d)$", r"\1:00")], " ")
    return dataclasses.replace(columns[0], array=joined, name="' with '".join(each.name for each in columns))


def _midnight(day: str, order: str) -> float | None:
    day = re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1 \2 \3", day)
    words = " ".join(word for word in re.findall(r"[a-z]+|\d+", day) if not _PASSED_OVER.fullmatch(word))
    for spelling in (*_CLEAR, *_ORDERS[order]):
        with contextlib.suppress(ValueError):
            return (datetime.datetime.strptime(words, spelling) - _EPOCH).total_seconds()
    return None


def _in_seconds(array: Any) -> Array:
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("ms"))
    ticks = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}[array.type.unit]
    return array.cast(pa.int64()).to_numpy(zero_copy_only=False) / ticks
