"""What a release stored must open, whole, in every later one. `scripts/make_*_fixture.py` made the archives."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tank
from tiny_runs import QUIET, first_actions

import tiller

STORED = "dt odt bc iql td3bc rebrac cql sac td3 ddpg dqn ppo trpo dreamer maddpg"


@pytest.fixture(scope="module", params=["format-1"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    shutil.unpack_archive(Path(__file__).with_name(f"{request.param}.zip"), folder)
    return folder


@pytest.mark.parametrize("name", ["log.tiller", "log.parquet", "log-v0"])
def test_a_stored_log_holds_its_steps(stored, name):
    log, steps = tiller.load_dataset(stored / name), np.arange(12)
    assert (log.lengths.tolist(), log.terminated.tolist(), log.returns.tolist()) == ([5, 7], [True, False], [-10, -56])
    np.testing.assert_allclose(log.observations, np.stack([np.cos(steps), np.sin(steps), steps / 4], 1), atol=1e-6)
    np.testing.assert_array_equal(log.actions[:, 0], steps / 4 - 1)


@pytest.mark.parametrize("name", STORED.split())
def test_a_stored_run_acts_as_it_did_and_can_be_carried_on(stored, name, tmp_path):
    run = tiller.Run(shutil.copytree(stored / "runs" / name, tmp_path / name))
    assert first_actions(run) == pytest.approx(json.loads((stored / "actions.json").read_text())[name], abs=1e-4)
    config, before = run.config, run.metrics
    inputs = {"env": config["env"], "data": stored / "log.tiller" if config["updates"] else None}
    budget = {"updates": 1} if config["updates"] else {"env_steps": 2}
    tiller.train(tiller.agents.CONFIGS[name](), init=run, out=tmp_path / "branch", **inputs, **budget, **QUIET)
    after = tiller.resume(run, progress=False, **inputs).metrics
    assert after[: len(before)] == before
    assert before[-1]["step"] < after[-1]["step"] == (config["updates"] or 0) + (config["env_steps"] or 0)


def test_an_option_that_is_newer_than_the_run_takes_its_default(stored, tmp_path):
    path = shutil.copytree(stored / "runs" / "ddpg", tmp_path / "run") / "config.json"
    record = json.loads(path.read_text())
    del record["patience"]
    path.write_text(json.dumps(record))
    assert tiller.resume(path.parent, progress=False).config["patience"] is None


def test_an_old_runs_config_repeats_a_setting_that_it_left_open(stored, tmp_path):
    earlier, config = tiller.Run(stored / "runs" / "cql"), tiller.agents.CQLConfig()
    assert earlier.config["settings"]["tau"] is None
    run = tiller.train(config, config=earlier.path, data=stored / "log.tiller", out=tmp_path, progress=False)
    assert run.config["settings"]["tau"] == 0.005


@pytest.mark.parametrize("name", ["pid", "pathwise", "plain"])
def test_a_stored_model_predicts_as_it_did_and_its_run_can_be_carried_on(name, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("models-1.zip"), tmp_path)
    run, expected = tmp_path / "runs" / name, json.loads((tmp_path / "expected.json").read_text())[name]
    predicted = tiller.load_model(run).predict(log := tmp_path / expected["log"], 2).predicted
    assert predicted[:, :3].ravel() == pytest.approx(expected["predicted"], abs=1e-3)
    actor = tiller.Actor(tiller.load_policy(run))
    actions = first_actions(run) if name == "plain" else [actor(now).item() for now in tank.readings(tank.rows(6))]
    assert actions == pytest.approx(expected["actions"], abs=1e-4)
    assert tiller.resume(run, data=log, progress=False).metrics[-1]["step"] == 8
