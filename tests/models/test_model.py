"""Fitting, checking and storing a model. The tank has gain 1, three minutes of dead time, and a pole at 7/8."""

import dataclasses
import json
import math

import numpy as np
import pytest
import tank
import torch

import tiller
from tiller import TillerError
from tiller.cli import main
from tiller.models import ModelConfig

LINEAR = ModelConfig(updates=0)
TABLE = tank.rows(1500)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tank.write(tmp_path_factory.mktemp("log") / "log.csv", TABLE)


@pytest.fixture(scope="module")
def model(log):
    return tiller.fit_model(log, task=tank.task(reward=None), config=LINEAR, horizon=20, out=log.parent / "model")


def fit(table, folder, config=LINEAR, **changes):
    return tiller.fit_model(tank.write(folder / "log.csv", table), task=tank.task(**changes), config=config)


def test_gain_and_times_are_found_in_the_plants_units(model):
    found = model.report.responses["valve"]["level"]
    assert (found.kind, found.inverse, model.report.time_unit, model.report.trusted) == (
        "settles",
        False,
        "seconds",
        True,
    )
    assert found.gain == pytest.approx(1, abs=0.02) and found.gain_low < found.gain < found.gain_high
    assert found.dead_time == pytest.approx(180, abs=20)
    assert found.time_constant == pytest.approx(-60 / math.log(7 / 8), rel=0.06)
    assert 0.04 < model.report.fit["level"].rmse < 0.08  # The sensor's own noise is 0.05.


def test_predictions_line_up_with_the_log_and_are_not_clamped(model, tmp_path):
    table = TABLE[:200]
    raised = [
        [time, level + 100, target, valve + 30, inflow + 70, mode] for time, level, target, valve, inflow, mode in table
    ]
    usual, far = (model.predict(tank.write(tmp_path / f"{at}.csv", each), 5) for at, each in enumerate((table, raised)))
    levels = np.array([row[1] for row in table])[usual.steps[:, None] + 1 + np.arange(6)]  # The first row is no step.
    assert usual.start[:, 0] == pytest.approx(levels[:, 0]) and usual.logged[..., 0] == pytest.approx(levels[:, 1:])
    assert usual.unchanged_rmse == pytest.approx(np.sqrt(np.square(levels[:, 1:] - levels[:, :1]).mean()), rel=1e-4)
    assert usual.outside.mean() < 0.1 and far.outside.all() and far.predicted.min() > 120


def test_the_networks_learn_what_a_line_cannot(tmp_path):
    random, level, table = np.random.default_rng(0), 25.0, []
    for row, valve in zip(TABLE[:800], random.uniform(0, 100, 200).repeat(4), strict=True):
        table.append([row[0], level, 50, valve, 10, "AUTO"])
        level += (valve**2 / 100 - level) / 2
    curved = ModelConfig(members=2, hidden=(16,), fit_horizon=2, updates=150, learning_rate=0.03)
    line, network = (fit(table, tmp_path, each, history=1).report.fit["level"].rmse for each in (LINEAR, curved))
    assert network < line / 3


@pytest.mark.parametrize("digits", [2, 1])
def test_a_closed_loop_with_a_steady_setpoint_cannot_show_its_gain(digits, tmp_path):
    """Rounding in the log looks like moves of the valve's own, but the level does not answer them."""
    random, level, valves, before, table = np.random.default_rng(0), 50.0, [50.0] * 3, 0.0, []
    for row in TABLE:
        seen = round(level + random.normal(0, 0.2), 2)
        valves.append(valves[-1] + 0.6 * (50 - seen - before) + 0.06 * (50 - seen))
        table.append([row[0], seen, 50, round(valves[-1], digits), row[4], "AUTO"])
        level, before = level + (valves.pop(0) + row[4] - 10 - level) / 8, 50 - seen
    report = fit(table, tmp_path).report
    assert not report.trusted and report.responses["valve"]["level"].gain is None
    assert "cannot show the gain of 'valve'" in report.doubts[0] and "move 'valve' by about 10 " in report.doubts[0]


def test_setpoint_changes_show_the_gain_and_a_still_valve_does_not(tmp_path):
    report = fit(tank.rows(1500, dither=0), tmp_path).report
    assert report.trusted and report.responses["valve"]["level"].gain == pytest.approx(1, abs=0.1)
    assert "never moved" in fit([[*row[:3], 50, *row[4:]] for row in TABLE[:200]], tmp_path).report.doubts[0]


@pytest.mark.parametrize("at", [1, 20])
def test_one_step_in_a_short_test_is_enough(at):
    """Its stretch must be neither held out nor spent on warming up the memory."""
    time = np.arange(200)
    level = 20 + 10 * (1 - 0.96 ** (time - at - 5).clip(0)) + np.random.default_rng(0).normal(0, 0.05, 200)
    log = {"time": 2.0 * time, "level": level, "valve": np.where(time < at, 40.0, 60)}
    task = tiller.Task(
        time="time", measurements={"y": "level"}, actions={"u": {"column": "valve", "low": 0, "high": 100}}
    )
    for seed in range(2):
        found = tiller.fit_model(log, task=task, config=LINEAR, seed=seed).report.responses["u"]["y"]
        assert (found.gain, found.dead_time + found.time_constant) == pytest.approx((0.5, 59), rel=0.15)


def test_a_stored_model_predicts_alike_and_damage_is_named(model, log, tmp_path):
    before, loaded = torch.get_rng_state(), tiller.load_model(model)
    assert loaded.report == model.report and loaded.task == model.task and torch.equal(before, torch.get_rng_state())
    assert np.array_equal(loaded.predict(log).predicted, model.predict(log).predicted)
    assert {path.suffix for path in model.path.rglob("*.*")} == {".json", ".safetensors", ".npy", ".html"}
    weights = loaded.save(tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    with pytest.raises(TillerError, match=r"model\.safetensors is missing or damaged"):
        tiller.load_model(tmp_path / "copy")


def test_the_command_measures_other_logs_and_keeps_names_as_text(log, tmp_path, capsys):
    actions = '[actions]\nvalve = { column = "LIC1.OP", low = 0, high = 100 }'
    (task := tmp_path / "task.toml").write_text(f'time = "Time"\n[measurements]\n"<b>" = "LIC1.PV"\n{actions}')
    other = tank.write(tmp_path / "other.csv", tank.rows(100, seed=2))
    flags = ["model", "--data", str(log), "--task", str(task), "--model.updates", "0", "--test", str(other)]
    main([*flags, "--horizon", "7", "--json", "--out", str(tmp_path / "model")])
    printed, page = json.loads(capsys.readouterr().out), (tmp_path / "model" / "report.html").read_text()
    assert (printed["horizon"], printed["tested_on"]) == (7, str(other))
    assert printed["fit"]["<b>"]["rmse"] < printed["fit"]["<b>"]["unchanged_rmse"] / 3
    assert printed["responses"]["valve"]["<b>"]["gain"] == pytest.approx(1, abs=0.05)
    assert "&lt;b&gt;, after a step in valve" in page and "<td><b>" not in page
    main(flags)
    assert "passed its checks" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"horizon": 0}, "horizon"),
        ({"horizon": 900}, "reach at most"),
        ({"config": {"members": 2}}, "ModelConfig"),
        ({"out": __file__}, "already in use"),
        ({"task": tank.task(keep="prev(level) > 0 and mode == 'MAN' and level == 50.01")}, "no step|at least 5 steps"),
    ],
)
def test_bad_input_is_refused_with_its_cause(options, cause, log):
    with pytest.raises(TillerError, match=cause):
        tiller.fit_model(log, **{"task": tank.task(), "config": LINEAR} | options)


def test_a_log_read_with_another_period_is_refused(model, log):
    slower = tiller.load_dataset(log, task=dataclasses.replace(model.task, period=120))
    with pytest.raises(TillerError, match="period 60"):
        model.predict(slower)
