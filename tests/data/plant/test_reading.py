import dataclasses
import re
from datetime import timedelta

import numpy as np
import pytest
import tank
from hypothesis import given
from hypothesis import strategies as st

import tiller
from tiller import TillerError


@pytest.fixture
def read(tmp_path):
    return lambda table, **changes: tiller.load_dataset(
        tank.write(tmp_path / "log.csv", table), task=tank.task(**changes)
    )


def test_a_step_holds_the_readings_the_position_in_force_the_action_and_its_reward(read):
    table = tank.rows(6)
    data = read(table, limits=["level <= 50", "valve >= 49"])
    level, target, valve, inflow = np.array([row[1:5] for row in table]).T
    np.testing.assert_array_equal(data.observations, np.stack([level[1:], target[1:], inflow[1:], valve[:-1]], 1))
    np.testing.assert_array_equal(data.actions[:, 0], valve[1:-1])
    np.testing.assert_allclose(data.rewards, -abs(target[1:-1] - level[2:]) - 0.1 * abs(np.diff(valve)[:-1]))
    np.testing.assert_allclose(data.limit_excess, np.stack([level[2:] - 50, 49 - valve[1:-1]], 1))


def test_cuts_are_truncations_and_lose_no_step(read):
    data = read(tank.rows(122))
    assert data.lengths.tolist() == [50, 50, 20]
    assert not data.terminated.any() and data.has_final_observation.all()


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("Bad", "bad cell"),
        ("I/O Timeout", "bad cell"),
        ("#N/A", "bad cell"),
        ("", "empty cell"),
        (-9999, "outside the valid range"),
    ],
)
def test_a_bad_cell_is_carried_over_twice_and_a_longer_fault_splits_the_log(read, cell, cause):
    table = tank.rows(40)
    for row in (10, 11, 20, 21, 22):
        table[row][1] = cell
    data = read(table, measurements={"level": {"column": "LIC1.PV", "low": 0, "high": 100}})
    assert data.observations[8:12, 0].tolist() == [table[9][1]] * 3 + [table[12][1]]
    assert data.lengths.tolist() == [18, 15]
    assert (data.summary.mended, data.summary.dropped, data.summary.kept) == ({cause: 2}, {cause: 3}, 37)


def test_missing_rows_are_mended_and_an_outage_is_a_gap(read):
    table = tank.rows(60)
    summary = read(table[:10] + table[11:30] + table[40:]).summary
    assert (summary.mended, summary.gaps, summary.stretches, summary.kept) == ({"missing row": 1}, 1, 2, 50)


def test_keep_cuts_rows_out_and_baseline_chooses_those_to_beat(read):
    table = tank.rows(50)
    for row in table[10:15]:
        row[4] = 0
    data = read(table, keep="inflow > 5", baseline='mode == "auto"')
    assert data.lengths.tolist() == [8, 33] and data.summary.dropped == {"not chosen by `keep`": 5}
    assert data.summary.baseline_steps == 19
    assert data.summary.baseline_reward == pytest.approx(data.rewards[-19:].mean())


@given(seed=st.integers(0, 10**6), period=st.sampled_from([None, 12, 25, 60]), long=st.booleans())
def test_no_value_comes_from_the_future(seed, period, long):
    """Each record's value is its own time, on an uneven clock with holes, so a row shows when its values were made."""
    from tiller.data.io.load import open_log, read_with_task

    random = np.random.default_rng(seed)
    times = np.cumsum(random.choice([10, 4, 13, 21, 200], 400, p=[0.7, 0.1, 0.1, 0.09, 0.01])).astype(float)
    log = {name: np.where(random.random(400) < 0.05, np.nan, times) for name in ("x", "d", "u")}
    roles = {
        "measurements": {"x": "x"},
        "disturbances": {"d": "d"},
        "actions": {"u": {"column": "u", "low": 0, "high": 1e6}},
    }
    task = tiller.Task(time="t", period=period, reward="x", history=2, **roles)
    table = {"t": times, **log}
    if long:
        table = {"t": np.tile(times, 3), "tag": np.repeat(list(log), 400), "value": np.concatenate([*log.values()])}
        task = dataclasses.replace(task, long={"tag": "tag", "value": "value"})
    source, reading = open_log(table, None)
    plant = read_with_task(source, task, reading)
    grid, kept = plant.rows.grid, plant.ages >= 0
    now = grid.seconds[kept] + times[0]
    assert kept.sum() > 30
    for name, recorded in log.items():
        newest_known = [np.nanmax(recorded[times <= moment + 1e-6]) for moment in now]
        np.testing.assert_array_equal(grid.values[name][kept], newest_known)


def test_changing_the_future_changes_no_earlier_observation(read):
    table = tank.rows(60)
    table[30][1] = table[31][1] = "Bad"
    before = read(table).observations
    for row in table[32:]:
        row[1] += 7
    np.testing.assert_array_equal(read(table).observations[:31], before[:31])


def test_a_longer_period_takes_every_so_many_rows(read):
    table = tank.rows(41)
    assert read(table, period="5 min").observations[:, 0].tolist() == [row[1] for row in table[5::5]]
    with pytest.raises(TillerError, match="readings only every 60 s"):
        read(table, period=10)


def test_a_wavering_clock_keeps_one_row_a_step(read):
    table, random = tank.rows(80), np.random.default_rng(0)
    clean = read(table)
    for row in table:
        row[0] += timedelta(seconds=int(random.integers(-3, 4)))
    np.testing.assert_array_equal(read(table, period=60).observations, clean.observations)


def test_history_grows_with_the_dead_time(read):
    short, long = (read(tank.rows(3000, delay=delay), history=None, episode=None).summary for delay in (2, 12))
    assert short.chosen == ["period", "history", "episode"]
    assert 3 <= short.history <= 8 and 13 <= long.history <= 26


def test_moves_by_feedback_alone_are_told_from_free_ones(read):
    closed, tested = (read(tank.rows(600, dither=dither)) for dither in (0, 1.5))
    assert closed.summary.movement["valve"].free_share < 0.05
    assert tested.summary.movement["valve"].free_move == pytest.approx(1.5, rel=0.15)
    assert ["feedback alone" in " ".join(data.warnings) for data in (closed, tested)] == [True, False]


def test_a_frozen_sensor_is_found(read):
    table = tank.rows()
    for row in table[100:140]:
        row[1] = 48.123
    frozen = read(table).summary.frozen
    assert list(frozen) == ["level"] and frozen["level"].rows == 40 and "2026-03-02 01:40" in frozen["level"].where


def test_logged_moves_past_the_limit_are_kept_and_counted(read):
    table = tank.rows(30, dither=0)
    for row in table[10:]:
        row[3] += 20
    data = read(table)
    assert data.summary.movement["valve"].past_max_move == 1 and data.actions[9, 0] == table[10][3]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"measurements": {"level": "LIC1.PW"}}, "Did you mean 'LIC1.PV'"),
        ({"time": "Tme"}, "Did you mean 'Time'"),
        ({"reward": "log(target - 50)"}, "gives nan on 119 rows, first at 2026-03-02 00:01:00"),
        ({"keep": "inflow > 500"}, "leaves no step to learn from"),
        ({"baseline": 'mode == "AUTOM"'}, "'mode' is never 'AUTOM'. Did you mean 'auto'"),
        ({"disturbances": {"inflow": "LIC1.MODE"}}, "holds text such as 'MAN'"),
    ],
)
def test_mistakes_are_named(read, changes, words):
    with pytest.raises(TillerError, match=re.escape(words)):
        read(tank.rows(181), **changes)


def test_a_log_with_its_own_episodes_is_read_by_elements():
    random = np.random.default_rng(0)
    log = {"obs": random.normal(size=(20, 3)), "action": random.uniform(-1, 1, (20, 1)), "reward": np.arange(20.0)}
    log |= {"terminated": np.arange(20) == 7, "truncated": np.arange(20) == 19}
    task = tiller.Task(
        history=1, measurements={"x": "obs[2]"}, actions={"u": {"column": "action[0]", "low": -1, "high": 1}}
    )
    data = tiller.load_dataset(log, task=task)
    assert data.terminated.tolist() == [True, False] and data.rewards.tolist() == list(range(19))
    np.testing.assert_array_equal(data.observations[:8, 0], log["obs"][:8, 2])


def test_a_store_keeps_its_task(read, tmp_path):
    data = read(tank.rows(), limits=["level <= 52"], baseline='mode == "AUTO"')
    tiller.convert(tmp_path / "log.csv", to=tmp_path / "store", task=data.task)
    stored = tiller.load_dataset(tmp_path / "store")
    assert stored.task == data.task and stored.fingerprint == data.fingerprint
    np.testing.assert_array_equal(stored.baseline, data.baseline)
    np.testing.assert_array_equal(stored.limit_excess, data.limit_excess)


def test_the_twelve_logs_of_a_heater_board(public_logs):
    data = tiller.load_dataset(public_logs / "tclab", task=public_logs.parent / "plants" / "tclab.toml")
    assert data.episodes == data.summary.stretches == 12 and data.summary.period == 5
    assert 15 < data.observations[:, 0].min() < data.observations[:, 0].max() < 100


def test_the_page_of_trends_shows_each_name_as_text(tmp_path):
    log = tank.write(tmp_path / "log.csv", tank.rows())
    task = tank.task(disturbances={"<script>x</script>": {"column": "FI2.PV", "unit": "<b>"}})
    tiller.inspect(log, task=task, to=tmp_path / "trends.html")
    page = (tmp_path / "trends.html").read_text(encoding="utf-8")
    assert page.count("<svg") >= 3 and "&lt;script&gt;x" in page and "<script" not in page and "<b>" not in page
