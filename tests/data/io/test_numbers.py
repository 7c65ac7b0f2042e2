"""Numbers as people write them, with and without a task."""

import numpy as np
import openpyxl
import pyarrow as pa
import pytest

import tiller
from tiller import Columns, TillerError

TASK = tiller.Task(
    history=1, measurements={"flow": "obs"}, actions={"valve": {"column": "action", "low": 0, "high": 9}}
)


@pytest.fixture(params=[None, TASK], ids=["plain", "task"])
def load(request):
    return lambda path, **columns: tiller.load_dataset(path, columns=Columns(**columns), task=request.param)


def write(folder, separator, cells):
    rows = [("obs", "action", "reward"), *((f'"{cell}"', "1", "2") for cell in cells)]
    (folder / "log.csv").write_text("".join(separator.join(row) + "\n" for row in rows), encoding="utf-8")
    return folder / "log.csv"


@pytest.mark.parametrize(
    ("separator", "mark"), [(";", ","), (";", "."), ("\t", "."), ("\t", ","), ("|", "."), (",", ",")]
)
def test_a_mark_that_may_group_thousands_is_asked_about(load, tmp_path, separator, mark):
    log = write(tmp_path, separator, ["998", f"1{mark}005", "997"])
    with pytest.raises(TillerError, match=rf"'1[{mark}]005' \(column 'obs', data row 2\).*--columns.decimal"):
        load(log)
    for decimal, sign in (("point", "."), ("comma", ",")):
        assert load(log, decimal=decimal).observations.ravel().tolist() == [998, 1.005 if sign == mark else 1005, 997]


@pytest.mark.parametrize(
    ("separator", "cells", "values"),
    [
        (",", ["998", "1.005", "7"], [998, 1.005, 7]),
        (";", ["998", "1,005", "0,5"], [998, 1.005, 0.5]),
        (",", ["998", "1,005", "1,234.5"], [998, 1005, 1234.5]),
        (";", ["998", "1.005", "-1.234,5"], [998, 1005, -1234.5]),
        ("\t", ["998", "1.005", "1.234.567"], [998, 1005, 1234567]),
        (";", ["998", "1\N{NO-BREAK SPACE}005", "1 234,5"], [998, 1005, 1234.5]),
        (";", ["998", "1'005", "1'234.5"], [998, 1005, 1234.5]),
        (",", ["(2.5)", "3-", "(1,234.5)"], [-2.5, -3, -1234.5]),
        (",", ["\uff12\uff0e\uff15", "1e-3", "\N{MINUS SIGN}4"], [2.5, 0.001, -4]),
    ],
)
def test_numbers_that_can_mean_only_one_thing_are_read(load, tmp_path, separator, cells, values):
    data = load(write(tmp_path, separator, cells))
    assert data.observations.ravel().tolist() == values
    assert not any("--columns.decimal" in warning for warning in data.warnings)


def test_three_decimals_throughout_are_decimals_with_a_warning(load, tmp_path):
    data = load(write(tmp_path, ";", ["20,125", "21,500", "22,000"]))
    assert data.observations.ravel().tolist() == [20.125, 21.5, 22]
    assert any("'20,125'" in warning and "--columns.decimal" in warning for warning in data.warnings)


def test_a_cell_that_contradicts_the_declared_mark_is_named(load, tmp_path):
    with pytest.raises(TillerError, match=r"'2.5' \(column 'obs', data row 2\), against --columns.decimal"):
        load(write(tmp_path, ";", ["1.250", "2.5", "3,5"]), decimal="comma")


def test_a_pair_in_brackets_is_not_a_negative_number(tmp_path):
    with pytest.raises(TillerError, match=r"holds '\(3,4\)'"):
        tiller.load_dataset(write(tmp_path, ";", ["(3,4)", "(3,5)"]))


def test_the_declared_mark_leaves_a_workbooks_own_numbers_alone(load, tmp_path):
    book = openpyxl.Workbook()
    for row in (["obs", "action", "reward"], [1.005, 1, 2], ["1.005", 1, 2], ["2,5", 1, 2]):
        book.active.append(row)
    book.save(tmp_path / "log.xlsx")
    assert load(tmp_path / "log.xlsx", decimal="comma").observations.ravel().tolist() == [1.005, 1005, 2.5]


def test_a_wide_table_is_read_in_blocks_and_still_names_a_bad_cell(tmp_path):
    values = np.arange(3 * 400).reshape(3, 400) / 4
    values[:, 200] = [1, 0, 1]
    columns = {f"obs_{at}": each for at, each in enumerate(values.T)} | {"action": [0.5] * 3, "reward": [1] * 3}
    np.testing.assert_array_equal(tiller.load_dataset(pa.table(columns)).observations, values)

    def read():
        rows = [columns, *zip(*columns.values(), strict=True)]
        (tmp_path / "log.csv").write_text("".join(";".join(map(str, row)).replace(".", ",") + "\n" for row in rows))
        return tiller.load_dataset(tmp_path / "log.csv")

    columns["obs_200"] = ["ON", "OFF", "ON"]
    np.testing.assert_array_equal(read().observations, values)
    for bad in ("NaN", "", "oops"):
        columns["obs_399"] = [1, bad, 3]
        with pytest.raises(TillerError, match=r"'obs_399' .* in data row 2"):
            read()
