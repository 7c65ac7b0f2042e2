"""In these logs the observation counts the true order, so that any other shows."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import tank

import tiller
from tiller import Columns, TillerError

TASK = tiller.Task(history=1, measurements={"x": "obs"}, actions={"u": {"column": "action", "low": 0, "high": 1}})
COUNT = 60
HOURS = [datetime(2024, 1, 30, 5) + timedelta(hours=hour) for hour in range(COUNT)]
CLOCKS = {
    "Timestamp (UTC)": lambda time: [time],
    "created_at": lambda time: [f"{time:%Y-%m-%dT%H:%M:%SZ}"],
    "Wann": lambda time: [f"{time:%d.%m.%Y %H:%M}"],
    "time_s": lambda time: [(time - HOURS[0]).total_seconds()],
    "t [s]": lambda time: [(time - HOURS[0]).total_seconds()],
    "stamp": lambda time: [int(time.replace(tzinfo=UTC).timestamp()) * 1000],
    "Date,Hour": lambda time: [time.date(), time.hour],
    "Hour,Date": lambda time: [f"{time:%H:%M}", time.date()],
    "Day,Time": lambda time: [time.date(), time.time()],
    "Year,Month,Day,Hour,Minute": lambda time: [time.year, time.month, time.day, time.hour, 5],
}


def write(folder, names, clocks, order=None):
    table = [[*clocks[at], at, 0.5, 1] for at in (range(len(clocks)) if order is None else order)]
    return tank.write(folder / "log.csv", table, [*names.split(","), "obs", "action", "reward"])


def read(path, task=None, **columns):
    return tiller.load_dataset(path, columns=Columns(**columns), task=task)


def order_of(data):
    return data.observations[:, 0].tolist()


def warned(data, *words):
    return any(all(each in warning for each in words) for warning in data.warnings)


@pytest.mark.parametrize("task", [None, TASK], ids=["plain", "task"])
@pytest.mark.parametrize("names", CLOCKS)
def test_newest_first_is_put_in_order_under_any_name(tmp_path, names, task):
    clocks = list(map(CLOCKS[names], HOURS))
    data = read(write(tmp_path, names, clocks, range(COUNT)[::-1]), task)
    assert order_of(data) == list(range(COUNT))
    assert warned(data, names.split(",")[0], "taken as the time") and not warned(data, "not used")
    in_order = read(write(tmp_path, names, clocks), task)
    assert in_order.fingerprint == data.fingerprint and not warned(in_order, "--columns.time")


def test_the_parts_of_a_time_can_be_named(tmp_path):
    log = write(tmp_path, "D,H", list(map(CLOCKS["Date,Hour"], HOURS)), np.random.default_rng(0).permutation(COUNT))
    assert order_of(read(log, time="D+H")) == order_of(read(log, TASK, time="D+H")) == list(range(COUNT))
    timed = read(log, tiller.Task(**TASK.to_dict(), time=["D", "H"]))
    assert (order_of(timed), timed.task.seconds) == (list(range(COUNT)), 3600)


def test_the_hours_of_a_day_are_ordered_where_each_date_is_an_episode(tmp_path):
    log = write(tmp_path, "Date,Hour", list(map(CLOCKS["Date,Hour"], HOURS[:5])), [4, 3, 2, 1, 0])
    assert order_of(read(log, episode="Date")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("name", "cells", "warning"),
    [
        ("created_at", ["", "2024-01-20 10:01", "2024-01-20 10:00"], "'created_at' runs backwards"),
        ("lap", [40, 30, 20, 10], "'lap' runs backwards"),
        ("time_s", [1, 2, 0, 1], "'time_s' goes back at data row 3"),
        ("serviced", ["2024-01-20", "2024-01-13", "2024-01-25", "2024-01-26"], "'serviced' goes back at data row 2"),
        ("created_at", ["2024-01-20 10:00"] * 30 + ["soon"], "'created_at' looks like a time"),
    ],
)
def test_a_column_that_only_may_be_the_time_is_named_and_orders_nothing(tmp_path, name, cells, warning):
    data = read(write(tmp_path, name, [[cell] for cell in cells]))
    assert order_of(data) == list(range(len(cells))) and warned(data, warning, f"--columns.time {name}")


def test_a_countdown_that_is_asked_for_as_an_observation_orders_nothing(tmp_path):
    data = read(write(tmp_path, "time_s", [[3], [2], [1]]), observation=("obs", "time_s"))
    assert order_of(data) == [0, 1, 2] and warned(data, "'time_s' runs backwards")


def test_dates_are_not_among_the_rest_of_the_columns(tmp_path):
    data = read(write(tmp_path, "created_at", [[time] for time in HOURS]), observation="*")
    assert data.specs.observation.names == ("obs",) and warned(data, "not used: created_at")


DRIFTING = (20 + 3 * np.sin(np.arange(COUNT) / 3)).round(2).tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [("T", [21.5, 19, 20.2]), ("T", [21, 19, 20]), ("T", [80, 61.5, 50.1, 44]), ("T", DRIFTING), ("t", DRIFTING)],
)
def test_a_temperature_named_t_stays_an_observation(tmp_path, name, cells):
    log = write(tmp_path, name, [[cell] for cell in cells])
    assert read(log, observation="*").observations.tolist() == [[cell, at] for at, cell in enumerate(cells)]
    assert order_of(read(log)) == order_of(read(log, TASK)) == list(range(len(cells)))


@pytest.mark.parametrize("names", ["T,step", "T,t"])
def test_a_temperature_beside_a_counter(tmp_path, names):
    data = read(write(tmp_path, names, [[21, 0], [19, 1], [20, 2]], [2, 0, 1]), observation="*")
    assert data.observations.tolist() == [[21, 0], [19, 1], [20, 2]]


@pytest.mark.parametrize("cells", [[0, 1, 2, 3], [0, 0.1, 0.2, 0.3], range(500, 530), HOURS])
def test_a_clock_named_t_in_capitals_is_still_the_time(tmp_path, cells):
    log = write(tmp_path, "T", [[cell] for cell in cells], np.roll(range(len(cells)), 2))
    assert read(log, observation="*").observations.tolist() == [[at] for at in range(len(cells))]


def autumn(minutes, zone="Europe/Berlin", change=datetime(2024, 10, 27, 1, tzinfo=UTC)):
    """The wall clock from four hours before summer time ends to four hours after."""
    moments = (change + timedelta(minutes=minute) for minute in range(-240, 240, minutes))
    return [[moment.astimezone(ZoneInfo(zone)).replace(tzinfo=None)] for moment in moments]


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("minutes", [5, 15, 30, 60])
@pytest.mark.parametrize("saved", ["as logged", "newest first", "sorted by local time"])
def test_the_hour_that_comes_twice_is_kept_apart(tmp_path, saved, minutes, zone):
    clocks = autumn(minutes)
    rows = list(range(len(clocks)))
    order = {"as logged": rows, "newest first": rows[::-1]}.get(saved) or sorted(rows, key=clocks.__getitem__)
    log = write(tmp_path, "time", clocks, order)
    for data in (read(log, timezone=zone), read(log, tiller.Task(**TASK.to_dict(), time="time", timezone=zone))):
        assert order_of(data) == rows
        assert warned(data, "summer time") == (zone is None) and not warned(data, "copies")


def test_the_change_is_found_by_the_rules_of_other_zones_and_under_any_name(tmp_path):
    clocks = autumn(15, "America/Chicago", datetime(2024, 11, 3, 7, tzinfo=UTC))
    assert order_of(read(write(tmp_path, "Local time", clocks))) == list(range(32))


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("copied", [13, 17])
def test_a_copy_of_a_row_in_the_hour_that_comes_twice_is_called_a_copy(tmp_path, copied, zone):
    order = sorted([*range(32), copied])
    data = read(write(tmp_path, "time", autumn(15), order), timezone=zone)
    assert order_of(data) == order and warned(data, f"first data row {copied + 2}", "remove the copies")


def test_two_swapped_rows_in_that_night_are_no_change_of_the_clock(tmp_path):
    clocks = [[datetime(2024, 10, 27) + timedelta(minutes=30 * at)] for at in range(10)]
    data = read(write(tmp_path, "time", clocks, [0, 1, 2, 3, 5, 4, 6, 7, 8, 9]))
    assert order_of(data) == list(range(10)) and not warned(data, "summer time")


@pytest.mark.parametrize(
    ("clocks", "order", "advice"),
    [
        ([[time] for time in HOURS[:3]], [2, 1, 1, 0], "remove one if it was logged twice"),
        ([[time.date()] for time in HOURS], range(COUNT)[::-1], "the rest of the time"),
        (autumn(15), np.random.default_rng(0).permutation(32), "--columns.timezone"),
    ],
)
def test_equal_times_among_rows_out_of_order_get_the_advice_that_fits(tmp_path, clocks, order, advice):
    with pytest.raises(TillerError, match=advice):
        read(write(tmp_path, "time", clocks, order))


def test_hours_that_run_backwards_through_midnight_are_not_sorted(tmp_path):
    with pytest.raises(TillerError, match="'Hour' runs backwards and starts again"):
        read(write(tmp_path, "Hour", [[hour % 24] for hour in range(20, 30)], range(10)[::-1]))


def test_a_nameless_index_that_counts_down_is_reported(tmp_path):
    assert warned(read(write(tmp_path, "", [[0], [1], [2]], [2, 1, 0])), "has no name, and runs backwards")


def test_a_frame_is_ordered_by_an_index_of_dates_or_by_durations():
    frame = pd.DataFrame({"obs": [2, 1, 0], "action": 0.5, "reward": 1})
    assert order_of(read(frame.set_index(pd.DatetimeIndex(HOURS[2::-1])))) == [0, 1, 2]
    assert order_of(read(frame.assign(elapsed=pd.to_timedelta([9, 5, 0], "s")))) == [0, 1, 2]


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_clock_that_counts_down_to_the_end_flag_keeps_the_order(has_ids):
    at = np.arange(COUNT)
    log = pd.DataFrame({"clock": 20 - at % 20, "obs": at, "action": 0.5, "reward": 1, "terminated": at % 20 == 19})
    data = read(log.assign(episode=at // 20) if has_ids else log)
    assert (order_of(data), data.lengths.tolist()) == (at.tolist(), [20, 20, 20])
    assert warned(data, "'clock' runs backwards", "keep the order")


def test_a_clock_that_runs_back_from_the_end_flag_is_newest_first():
    at = np.arange(COUNT)
    log = pd.DataFrame({"clock": at, "obs": at, "action": 0.5, "reward": 1, "terminated": at == COUNT - 1})
    assert order_of(read(log[::-1].reset_index(drop=True))) == at.tolist()
