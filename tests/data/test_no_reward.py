import json

import h5py
import numpy as np
import pytest
from tiny_runs import CASES, QUIET

import tiller
from tiller import TillerError, load_dataset
from tiller.agents import BCConfig
from tiller.cli import main
from tiller.data import from_steps

SEEN = np.linspace(-1, 1, 40)[:, None]
LOG = {"observations": SEEN, "actions": SEEN / 2, "terminals": np.arange(40) % 8 == 7}


@pytest.mark.parametrize(
    "log",
    [
        [{"obs": [1, 2], "action": [0.1]}, {"obs": [3, 4], "action": [0.2]}],
        [{"obs": [[1, 2], [3, 4]], "action": [0.1, 0.2], "terminated": True}],
        {"obs": [[1, 2], [3, 4]], "action": [0.1, 0.2]},
    ],
    ids=["steps", "episodes", "arrays"],
)
def test_logs_from_python(log):
    data = load_dataset(log)
    assert (data.observations.tolist(), data.actions.tolist()) == ([[1, 2], [3, 4]], [[0.1], [0.2]])
    assert not data.has_rewards and not from_steps(SEEN, SEEN).has_rewards


def test_inspect_gives_no_return_and_says_how_to_name_the_reward(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("Line 3\nobs,action,profit\n1,0.5,7\n2,0.25,8\n")
    main(["inspect", str(tmp_path / "log.csv")])
    printed = capsys.readouterr().out
    assert all(each in printed for each in ("Return        unknown", "not used: profit", "--columns.reward"))
    main(["inspect", str(tmp_path / "log.csv"), "--json"])
    assert json.loads(capsys.readouterr().out)["mean_return"] is None


@pytest.mark.parametrize("name", ["log.tiller", "log.parquet", "log-v0"])
def test_a_conversion_invents_no_reward(tmp_path, name):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(LOG)
    data = load_dataset(tiller.convert(tmp_path / "log.h5", to=tmp_path / name))
    assert (data.has_rewards, data.steps) == (False, 40)


def test_bc_learns_and_nothing_is_estimated(tmp_path):
    run = tiller.train(BCConfig(hidden=(16,), learning_rate=0.01), data=LOG, updates=150, out=tmp_path, **QUIET)
    assert tiller.Actor(tiller.load_policy(run))(np.array([0.6]))[0] == pytest.approx(0.3, abs=0.1)
    assert run.config["logged_return"] is None
    with pytest.raises(TillerError, match="An estimate needs rewards"):
        tiller.estimate(run, data=LOG)


@pytest.mark.parametrize("config", [CASES["iql"][0], CASES["dt"][0], BCConfig(best_fraction=0.5)])
def test_whatever_needs_rewards_refuses(tmp_path, config):
    with pytest.raises(TillerError, match=r"needs rewards, and the data has no reward column.*--columns\.reward"):
        tiller.train(config, data=LOG, updates=1, out=tmp_path / "run", **QUIET)
    assert not (tmp_path / "run").exists()
