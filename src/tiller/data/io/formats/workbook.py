"""Excel and OpenDocument workbooks. Each sheet is rewritten as CSV, so that one reader serves both."""

import contextlib
import csv
import datetime
import zipfile
from collections.abc import Iterator
from typing import Any

import python_calamine

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import File, refusing_damage, require_modest_archive, scratch_file
from tiller.data.io.formats.delimited import read_rows
from tiller.data.io.table.chunk import Chunk
from tiller.data.io.table.decimal_marks import MARKS
from tiller.data.io.table.header import Header, find_header


def read_workbook(file: File, context: ReadContext) -> Iterator[Chunk]:
    """The sheet that is most like a log, and every other that has its header or two of a task's columns."""
    if zipfile.is_zipfile(file.path):
        with refusing_damage(file.name), zipfile.ZipFile(file.path) as archive:
            require_modest_archive(archive, file.path, file.name)
    with contextlib.ExitStack() as scratch:
        if not (sheets := dict(_sheets_as_csv(file, context, scratch))):
            raise TillerError(f"{file.name} is empty.")
        headers = {name: find_header(sheet, context, ",") for name, sheet in sheets.items()}
        best = headers[max(sheets, key=lambda name: (headers[name].matches, sheets[name].path.stat().st_size))]
        logs = [name for name, header in headers.items() if _folded(header) == _folded(best) or header.matches > 1]
        if others := [name for name in sheets if name not in logs]:
            context.notes.append(f"These sheets of {file.name} have other columns, and are not read: {listed(others)}.")
        for name in logs:
            yield from read_rows(sheets[name], headers[name], context)


def _sheets_as_csv(file: File, context: ReadContext, scratch: contextlib.ExitStack) -> Iterator[tuple[str, File]]:
    mark = MARKS[context.columns.decimal or "point"]
    try:
        # From a stream the format is told by the content, and an unpacked file has no suffix.
        with file.path.open("rb") as stream, python_calamine.CalamineWorkbook.from_filelike(stream) as workbook:
            for name in workbook.sheet_names:
                if (sheet := workbook.get_sheet_by_name(name)).start is None:
                    continue
                path = scratch.enter_context(scratch_file(context.allocator.folder))
                with path.open("w", encoding="utf-8", newline="") as text:
                    csv.writer(text).writerows([_as_typed(cell, mark) for cell in row] for row in sheet.iter_rows())
                title = file.name if len(workbook.sheet_names) == 1 else f"{file.name}, sheet {name}"
                yield name, File(title, path, "CSV")
    except python_calamine.CalamineError as error:
        raise TillerError(
            f"{file.name} cannot be read as a workbook: {error}. If it is text, end its name in .csv."
        ) from None


def _folded(header: Header) -> set[str]:
    return {name.lower() for name in header.names if name}


def _as_typed(cell: Any, mark: str) -> Any:
    if isinstance(cell, datetime.timedelta):
        cell = cell.total_seconds()
    if not isinstance(cell, float):
        return cell
    if cell.is_integer() and abs(cell) < 2**53:
        return int(cell)
    text = repr(cell)
    return text.replace(".", mark) + "0" * (text[-4:-3] == ".")  # Three decimals could pass for grouped thousands.
