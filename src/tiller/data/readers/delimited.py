"""CSV and TSV tables, as people and spreadsheets save them."""

import csv
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tiller.core.errors import TillerError
from tiller.data import limits
from tiller.data.sources import File
from tiller.data.steps import Reading
from tiller.data.tables.chunks import Chunk
from tiller.data.tables.parts import names_reward

_HEADER_WITHIN = 50


def read_delimited(file: File, reading: Reading) -> Iterator[Chunk]:
    """Every cell stays text here, so that no type is guessed from the first rows."""
    try:
        lines, separator, header = _find_header(file, reading)
        named = [(at, name) for at, name in enumerate(header) if name]
        mark = "," if separator == ";" else "."
        yield Chunk(file=file.name, columns=[((name,), pa.nulls(0)) for _, name in named], decimal_mark=mark)
        nameless = [at for at, name in enumerate(header) if at and not name]  # The first is an index, as pandas has it.
        for batch in _batches(file, lines, separator, len(header)):
            for at in [at for at in nameless if pc.any(pc.match_substring_regex(batch[at], r"\S")).as_py()]:
                nameless.remove(at)
                reading.notes.append(f"Column {at + 1} of {file.name} is not used, since it has no name. Give it one.")
            yield Chunk(file=file.name, columns=[((name,), batch[at]) for at, name in named], decimal_mark=mark)
    except (UnicodeDecodeError, pa.ArrowInvalid) as error:
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise TillerError(f"{file.name} is not UTF-8 text. Save it as CSV UTF-8.") from None
        raise TillerError(f"{file.name} cannot be read as a table: {textwrap.shorten(str(error), 300)}") from None


def _find_header(file: File, reading: Reading) -> tuple[list[str], str, list[str]]:
    """The lines down to the header, its separator and its names. It has a reward, and more names than any title."""
    lines = list[str]()
    with file.path.open(encoding="utf-8", newline="") as text:
        while len(lines) < _HEADER_WITHIN and (line := text.readline(limits.CSV_ROW_BYTES)):
            if len(line) == limits.CSV_ROW_BYTES:
                raise _too_long(file)
            lines.append(line)
    if not "".join(lines).strip("\ufeff \t\r\n"):
        raise TillerError(f"{file.name} is empty.")

    def cells(at: int, separator: str) -> list[str]:
        line = lines[at].removeprefix("\ufeff")
        limits.require_few_columns(line.count(separator) + 1 if '"' not in line else 0, file.name)
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
        except csv.Error:  # A wide row is one huge cell to the wrong separator.
            return []

    def likeness(place: tuple[int, str]) -> tuple[bool, int]:
        names = list(filter(_is_name, cells(*place)))
        return len(names) > 1 and any(names_reward(name, reading.columns) for name in names), len(names)

    at, separator = max(itertools.product(range(len(lines)), ";\t|,"), key=likeness)
    limits.require_few_columns(len(header := cells(at, separator)), file.name)
    for above in range(at):
        held = list(filter(None, row := cells(above, separator)))
        if len(row) == len(header) and len(held) > 2 * sum(map(_is_name, held)) and len(held) > 2:
            raise TillerError(f"{file.name}: line {above + 1} looks like data, but the header is on line {at + 1}.")
    return lines[: at + 1], separator, header


def _is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not re.fullmatch(r"[-+\d.,\s]+[eE][-+\d\s]+", cell)


def _batches(file: File, above: list[str], separator: str, width: int) -> Iterator[Any]:
    if (start := len("".join(above).encode())) == file.path.stat().st_size:
        return
    ragged = list[Any]()

    def on_ragged(row: Any) -> str:
        if row.text.replace(separator, "").strip():
            ragged.append(row)
        return "error" if ragged else "skip"

    names = list(map(str, range(width)))
    with pa.OSFile(str(file.path)) as stream:
        stream.seek(start)
        try:
            for batch in pyarrow.csv.open_csv(
                stream,
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=limits.CSV_ROW_BYTES),
                pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=on_ragged),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            ):
                _require_closed_quotes(batch, separator, file)
                yield _without_blank_rows(batch)
        except pa.ArrowInvalid as error:
            if ragged:
                raise TillerError(
                    f"{file.name}: data row {ragged[0].number} has {ragged[0].actual_columns} cells, but the header has"
                    f" {width}: {ragged[0].text[:100]!r}"
                ) from None
            if "straddling" in str(error):
                raise _too_long(file) from None
            if "Empty CSV" not in str(error):
                raise


def _without_blank_rows(batch: Any) -> Any:
    blank = None
    for column in batch.columns:
        empty = pc.equal(pc.binary_length(pc.ascii_trim_whitespace(column)), 0)
        if not (blank := empty if blank is None else pc.and_(blank, empty)).true_count:
            return batch
    return batch.filter(pc.invert(blank))


def _require_closed_quotes(batch: Any, separator: str, file: File) -> None:
    """A quote that is never closed makes one cell of the rows below it."""
    for column in batch.columns:
        content = column.buffers()[2].to_pybytes()
        if b"\n" in content or b"\r" in content:
            tests = (
                pc.match_substring_regex(column, r"[\r\n]"),
                pc.greater_equal(pc.count_substring(column, separator), batch.num_columns - 1),
            )
            if len(swallowing := column.filter(pc.and_(*tests))):
                raise TillerError(
                    f"{file.name}: a quote is not closed, so whole rows lie in the cell {swallowing[0].as_py()[:60]!r}."
                )


def _too_long(file: File) -> TillerError:
    return TillerError(
        f"{file.name} has a row of over {limits.CSV_ROW_BYTES // 2**20} MiB, which is the limit, or an unclosed quote."
    )
