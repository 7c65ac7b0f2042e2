"""One log, saved in the ways that historians and spreadsheets save it, always gives the same steps."""

import gzip
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import openpyxl
import pandas as pd
import pytest
import tank
import xlwt

import tiller
from tiller import TillerError

TABLE = tank.rows(120)
TABLE[40][1], TABLE[70][4] = "Bad", "I/O Timeout"
UNITS = ["", "%", "%", "%", "m³/h", ""]
BROKEN = ["Time", "LIC1.PV\n[%]", *tank.HEADER[2:]]
LONG = {"long": {"tag": "Tag", "value": "Value"}}


def timed(spell):
    return lambda folder: tank.write(folder / "log.csv", [[spell(row[0]), *row[1:]] for row in TABLE])


def workbook(folder):
    book = openpyxl.Workbook()
    book.active.append(["Exported from the historian"])
    sheet = book.create_sheet("Data")
    for row in [["Tank 1"], [], tank.HEADER, UNITS, *TABLE]:
        sheet.append(row)
    book.save(folder / "log.xlsx")
    return folder / "log.xlsx"


def old_workbook(folder):
    book, date = xlwt.Workbook(), xlwt.easyxf(num_format_str="yyyy-mm-dd hh:mm")
    sheet = book.add_sheet("Data")
    for at, row in enumerate([tank.HEADER, *TABLE]):
        for column, cell in enumerate(row):
            sheet.write(at, column, cell, *[date] * isinstance(cell, datetime))
    book.save(folder / "log.xls")
    return folder / "log.xls"


def open_document(folder):
    pd.DataFrame(TABLE, columns=tank.HEADER).to_excel(folder / "log.ods", index=False)
    return folder / "log.ods"


def continental(folder):
    table = [[f"{row[0]:%d.%m.%Y %H:%M}", *(str(cell).replace(".", ",") for cell in row[1:])] for row in TABLE]
    return tank.write(folder / "log.csv", [UNITS, *table], encoding="cp1252", delimiter=";")


def long_form(folder, by_tag=False):
    table = [[tag, row[0], cell] for row in TABLE for tag, cell in zip(tank.HEADER[1:], row[1:], strict=True)]
    table.sort(key=lambda row: row[0 if by_tag else 1])
    return tank.write(folder / "log.csv", table, ["Tag", "Time", "Value"])


def on_change(folder):
    table = [
        [tag, row[0], row[at]]
        for number, row in enumerate(TABLE)
        for at, tag in enumerate(tank.HEADER)
        if at and (at not in (2, 5) or not number or row[at] != TABLE[number - 1][at])
    ]
    return tank.write(folder / "log.csv", table, ["Tag", "Time", "Value"])


def two_columns(folder):
    table = [[f"{row[0]:%m/%d/%Y}", f"{row[0]:%I:%M:%S %p}", *row[1:]] for row in TABLE]
    return tank.write(folder / "log.csv", table, ["Date", *tank.HEADER])


def overlapping_files(folder):
    tank.write(folder / "b.csv", TABLE[:70])
    tank.write(folder / "a.csv", [row[::-1] for row in TABLE[60:]], tank.HEADER[::-1])
    return folder


def a_file_for_each_tag(folder):
    for at, tag in enumerate(tank.HEADER[1:], 1):
        tank.write(folder / f"{tag}.csv", [[row[0], row[at]] for row in TABLE], ["Time", tag])
    return folder


def packed(folder):
    (folder / "log.gz").write_bytes(gzip.compress(tank.write(folder / "log.csv", TABLE).read_bytes()))
    return folder / "log.gz"


def local(first):
    """Berlin's wall clock, from this moment in UTC."""
    zone = ZoneInfo("Europe/Berlin")
    return timed(lambda time: f"{(first + (time - tank.START)).astimezone(zone):%Y-%m-%d %H:%M:%S}")


SPRING, AUTUMN = datetime(2026, 3, 29, 0, 30, tzinfo=UTC), datetime(2026, 10, 25, 0, 10, tzinfo=UTC)
BERLIN = {"timezone": "Europe/Berlin"}
SAVED = {
    "xlsx with a title, units and a sheet of notes": (workbook, {}),
    "xls": (old_workbook, {}),
    "ods": (open_document, {}),
    "UTF-16 with tabs": (lambda folder: tank.write(folder / "log.txt", TABLE, encoding="utf-16", delimiter="\t"), {}),
    "dat": (lambda folder: tank.write(folder / "log.dat", TABLE, delimiter="\t"), {}),
    "semicolons, decimal commas, units and Windows-1252": (continental, {}),
    "newest first": (lambda folder: tank.write(folder / "log.csv", TABLE[::-1]), {}),
    "trailing commas": (lambda folder: tank.write(folder / "log.csv", [[*row, ""] for row in TABLE]), {}),
    "lower case": (lambda folder: tank.write(folder / "log.csv", TABLE, [name.lower() for name in tank.HEADER]), {}),
    "long": (long_form, LONG),
    "long, tag by tag": (lambda folder: long_form(folder, by_tag=True), LONG),
    "long, with settings only when they change": (on_change, LONG),
    "a date and a time": (two_columns, {"time": ["Date", "Time"]}),
    "overlapping files": (overlapping_files, {}),
    "a file for each tag": (a_file_for_each_tag, {}),
    "a bare gz": (packed, {}),
    "a line break in a header cell": (
        lambda folder: tank.write(folder / "log.csv", TABLE, BROKEN),
        {},
    ),
    "compact dates": (timed(lambda time: f"{time:%Y%m%dT%H%M%S}"), {}),
    "dates as in file names": (timed(lambda time: f"{time:%Y-%m-%d_%H-%M-%S}"), {}),
    "a named zone": (timed(lambda time: f"{time} CET"), {}),
    "ctime": (timed(datetime.ctime), {}),
    "epoch seconds": (timed(lambda time: int(time.replace(tzinfo=UTC).timestamp())), {}),
    "offsets": (timed(lambda time: (AUTUMN + (time - tank.START)).astimezone(ZoneInfo("CET")).isoformat()), {}),
    "the start of summer time": (local(SPRING), BERLIN),
    "the end of summer time": (local(AUTUMN), BERLIN),
    "the end of summer time, with no zone given": (local(AUTUMN), {}),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    log = tank.write(tmp_path_factory.mktemp("clean") / "log.csv", TABLE)
    return tiller.load_dataset(log, task=tank.task(baseline='mode == "AUTO"'))


@pytest.mark.parametrize(("save", "keys"), SAVED.values(), ids=SAVED)
def test_the_same_steps(save, keys, clean, tmp_path):
    data = tiller.load_dataset(save(tmp_path), task=tank.task(baseline='mode == "AUTO"', **keys))
    assert clean.steps == 118 and data.summary.mended == {"bad cell": 2}
    for part in ("observations", "actions", "rewards", "lengths", "baseline"):
        np.testing.assert_array_equal(getattr(data, part), getattr(clean, part))


def test_two_plants_in_one_folder_are_not_mixed(tmp_path):
    for seed in (0, 1):
        tank.write(tmp_path / f"{seed}.csv", tank.rows(30, seed))
    with pytest.raises(TillerError, match=r"different values of 'level' for the same time.*separate-files"):
        tiller.load_dataset(tmp_path, task=tank.task())
    assert tiller.load_dataset(tmp_path, task=tank.task(), columns=tiller.Columns(separate_files=True)).steps == 56


def test_dates_that_could_be_read_two_ways_are_asked_about(tmp_path):
    days = [datetime(2026, 1, 1) + timedelta(days=day) for day in (0, 1, 2, 31, 32, 33, 59, 60, 61)]
    log = tank.write(
        tmp_path / "log.csv", [[f"{day:%d/%m/%Y}", *row[1:]] for day, row in zip(days, TABLE, strict=False)]
    )
    with pytest.raises(TillerError, match="day-first"):
        tiller.load_dataset(log, task=tank.task())
    assert tiller.load_dataset(log, task=tank.task(dates="day-first")).observations[0, 0] == TABLE[1][1]


def test_without_a_task_a_bad_cell_is_still_refused(tmp_path):
    columns = tiller.Columns(observation=("LIC1.PV",), action=("LIC1.OP",), reward="LIC1.SP")
    with pytest.raises(TillerError, match=r"LIC1\.PV.*41"):
        tiller.load_dataset(tank.write(tmp_path / "log.csv", TABLE), columns=columns)
