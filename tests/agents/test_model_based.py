"""`pathwise` and `pid`, on a tank whose truth is known."""

import dataclasses

import numpy as np
import pytest
import tank
from tiny_runs import as_if_killed, assert_same_tensors

import tiller
from tiller import TillerError
from tiller.agents import PathwiseConfig, PIDConfig
from tiller.agents.pid import first_tuning, pair_loops
from tiller.cli import main
from tiller.models import ModelConfig, model_of
from tiller.testing.problems import Level, random_log

LINEAR, QUICK = ModelConfig(members=2, hidden=(4,), updates=0), {"progress": False, "engine": "torch", "held_out": 0}
TABLE = tank.rows(900)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tank.write(tmp_path_factory.mktemp("log") / "log.csv", TABLE)


@pytest.fixture(scope="module")
def model(log):
    return tiller.fit_model(log, task=tank.task(), config=LINEAR, out=log.parent / "model")


@pytest.fixture(scope="module")
def pid(log):
    config = PIDConfig(new_model=LINEAR, horizon=20, batch_size=16)
    options = QUICK | {"held_out": None, "eval_every": 100, "checkpoint_every": 12}
    return tiller.train(config, data=log, task=tank.task(episode=20), updates=15, out=log.parent / "pid", **options)


def levels(run):
    """On the true tank, as the setpoint steps from 47 to 55."""
    actor, level, valves, found = tiller.Actor(tiller.load_policy(run)), 47.0, [47.0] * 3, []
    for step in range(45):
        valves.append(actor({"level": level, "target": 55 if step else 47, "inflow": 10, "valve": valves[-1]}).item())
        found.append(level := level + (valves.pop(0) - level) / 8)
    return np.array(found)


def test_pathwise_follows_a_setpoint_and_stops_short_of_a_limit(log, model, tmp_path):
    config = PathwiseConfig(model=model, hidden=(8,), horizon=20, batch_size=32, learning_rate=0.05)
    free, limited = (
        levels(
            tiller.train(
                config, data=log, task=tank.task(limits=limits), updates=50, out=tmp_path / str(len(limits)), **QUICK
            )
        )
        for limits in ([], ["level <= 52"])
    )
    # The logged loop still has a third of the step to go by then.
    assert np.abs(free[25:] - 55).mean() < 1 and 49 < limited[25:].mean() < 53
    assert model_of(tmp_path / "1").task.limits == ("level <= 52",)


def test_the_printed_gains_are_those_of_the_policy(pid):
    (loop,), actor = tiller.pid_gains(pid), tiller.Actor(tiller.load_policy(pid))
    assert (loop.action, loop.measurement, loop.time_unit) == ("valve", "level", "seconds") and loop.kp > 0
    assert (loop.ki, loop.kd) == pytest.approx((loop.kp / loop.ti, loop.kp * loop.td))
    # A textbook positional PID, with the period of 60 s. The readings are too calm for any limit to be met.
    random, integral, slope, before, valve, bias = np.random.default_rng(0), 0.0, 0.0, None, 50.0, None
    for level, target, inflow in random.normal([50, 50, 10], 0.05, (12, 3)):
        integral += 60 * (target - level)
        slope = (loop.filter_time * slope + level - (before or level)) / (loop.filter_time + 60)
        direct = loop.kp * (target - level) + loop.feed_forward["inflow"] * inflow
        bias, before = 50 - direct if bias is None else bias, level
        valve = actor({"level": level, "target": target, "inflow": inflow, "valve": valve}).item()
        assert valve == pytest.approx(bias + direct + loop.ki * integral - loop.kd * slope, abs=1e-6)
    assert np.abs(levels(pid)[25:] - 55).mean() < 1


def test_pid_resumes_in_the_model_that_it_kept_and_shows_its_gains(pid, tmp_path, capsys):
    cut, kp = as_if_killed(pid, 1, tmp_path / "cut"), f"Kp {tiller.pid_gains(pid)[0].kp:.4g}, Ti"
    main(["resume", str(cut.path)])
    printed = capsys.readouterr()
    assert_same_tensors(pid, cut)
    assert kp in printed.out and "Fitting" not in printed.err and kp in (pid.path / "report.html").read_text()
    assert "held_out_model_reward" in pid.metrics[-1]


def test_loops_are_paired_by_relative_gain_and_not_by_the_largest():
    # The relative gain of the diagonal is 1 / (1 - (3 * 0.1) / (1 * -1)) = 0.77, and in the second case it is -1.
    assert pair_loops(np.array([[1, 3], [0.1, -1]])).tolist() == [0, 1]
    assert pair_loops(np.array([[1, 2], [1, 1]])).tolist() == [1, 0]
    assert pair_loops(np.array([[0.1, -2, 0.5]])).tolist() == [1]


def test_the_first_tuning_takes_the_sign_and_the_delay_of_a_ramp():
    assert first_tuning(-0.5 * (np.arange(41.0) - 4).clip(0)) == pytest.approx((-0.3 / (0.5 * 5), 36, 5 / 8))


def test_an_untrusted_model_is_named_in_training_and_in_the_report(tmp_path, caplog):
    log = tank.write(tmp_path / "log.csv", [[*row[:3], 50, *row[4:]] for row in TABLE[:200]])
    run = tiller.train(
        PIDConfig(new_model=LINEAR, horizon=3), data=log, task=tank.task(), updates=1, out=tmp_path / "run", **QUICK
    )
    assert "cannot be trusted" in caplog.text and "cannot be trusted" in (run.path / "report.html").read_text()


def test_a_long_history_does_not_drown_the_error_and_straying_is_named(log, model, tmp_path, caplog):
    config = PathwiseConfig(model=model, horizon=30, batch_size=4, learning_rate=0.1)
    beyond = tank.task(history=50, setpoints={"target": {"of": "level", "low": 200, "high": 300}})
    data = tiller.load_dataset(log, task=beyond)
    run = tiller.train(config, data=data, updates=4, out=tmp_path, **QUICK)
    spread = tiller.load_policy(run).policy.scale_observation.leaves[0].spread
    level, target = data.observations[:, :2].T
    # There are 201 inputs, so all but the error count a quarter.
    assert spread[[0, 4]].tolist() == pytest.approx([4 * level.std(), (target - level).std()], rel=0.01)
    assert "outside the range of the logs" in caplog.text


def test_mistakes_are_refused_before_anything_is_written(log, model, tmp_path):
    two = {"target": {"column": "LIC1.SP", "of": "level"}, "other": {"of": "level", "low": 0, "high": 1}}
    plant, plain = {"data": log, "task": tank.task()}, {"data": random_log(Level("continuous"))}
    for config, given, cause in [
        (PIDConfig(), plain, r"needs a task with \[setpoints\]"),
        (PIDConfig(), plant | {"task": tank.task(setpoints=two)}, "2 setpoints for 1 action"),
        (PathwiseConfig(), {"data": random_log(Level("discrete"))}, "needs continuous actions"),
        (PathwiseConfig(), {"env": "Pendulum-v1", "env_steps": 5, "held_out": None}, "only from logs"),
        (PathwiseConfig(), plant | {"task": dataclasses.replace(tank.task(), reward=None)}, "needs rewards"),
        (PathwiseConfig(model=str(tmp_path)), plant, "no model at"),
        (PathwiseConfig(model=model), plain, "has a task"),
        (PathwiseConfig(model=model), plant | {"task": tank.task(disturbances={})}, r"disturbances \['inflow'\]"),
    ]:
        with pytest.raises(TillerError, match=cause):
            tiller.train(config, out=tmp_path / "run", **QUICK | given)
    assert not (tmp_path / "run").exists()
