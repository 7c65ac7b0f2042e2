"""One log of 12 episodes of 20 steps, whose only end flag always fires, in every format that can hold it."""

import json

import h5py
import numpy as np
import pandas as pd
import pytest

import tiller
from tiller import Columns, TillerError, load_dataset
from tiller.agents import BCConfig
from tiller.data.time_limits import at_fixed_length
from tiller.estimating.value import Discounting, ReturnTable

SEEN, ACTED = np.linspace(0, 1, 252)[:, None], np.linspace(-1, 1, 240)[:, None]
FLAG, EARNED = np.arange(240) % 20 == 19, np.ones(240)
STEPS = {"observations": SEEN[:240], "actions": ACTED, "rewards": EARNED, "terminals": FLAG}


def imitation(path):
    np.savez(path, obs=SEEN, acts=ACTED, rews=EARNED, indices=np.arange(20, 240, 20), terminal=[True] * 12)


def d4rl(path):
    with h5py.File(path, "w") as file:
        file.update(STEPS)


def robomimic(path):
    with h5py.File(path, "w") as file:
        for number in range(12):
            demo = file.create_group(f"data/demo_{number}")
            demo.update({"obs/arm": SEEN[:20], "actions": ACTED[:20], "rewards": EARNED[:20], "dones": FLAG[:20]})


def table(path, flag="done"):
    pd.DataFrame({"obs": SEEN[:240, 0], "action": ACTED[:, 0], "reward": EARNED, flag: FLAG}).to_csv(path, index=False)
    return path


WRITERS = {"a.npz": imitation, "b.npz": lambda path: np.savez(path, **STEPS), "c.h5": d4rl, "d.h5": robomimic}


@pytest.mark.parametrize(("name", "write"), [*WRITERS.items(), ("e.csv", table)])
def test_every_format_takes_it_for_a_time_limit_unless_told(tmp_path, name, write):
    write(path := tmp_path / name)
    data = load_dataset(path)
    assert (data.lengths.tolist(), data.terminated.sum()) == ([20] * 12, 0)
    assert any("after exactly 20 steps in 12 of 12 episodes, which is taken" in each for each in data.warnings)
    assert load_dataset(path, columns=Columns(time_limit="none")).terminated.all()


def test_a_flag_named_terminated_stands_with_a_warning_and_can_be_overruled_in_a_store(tmp_path):
    data = load_dataset(table(tmp_path / "log.csv", "terminated"))
    assert data.terminated.all() and any("--columns.time-limit longest" in each for each in data.warnings)
    store = tiller.convert(data, to=tmp_path / "log.tiller")
    cut = load_dataset(store, columns=Columns(time_limit="longest"))
    assert not cut.terminated.any() and not any("time-limit" in each for each in cut.warnings)


def test_a_store_cannot_give_back_terminations_that_it_never_held(tmp_path):
    store = tiller.convert(table(tmp_path / "log.csv"), to=tmp_path / "log.tiller")
    with pytest.raises(TillerError, match="Read the original log again"):
        load_dataset(store, columns=Columns(time_limit="none"))


@pytest.mark.parametrize(
    ("lengths", "cut"),
    [([10] * 50 + [200] * 3, 3), ([18, 19, 19, 20, 20, 20], 0), ([5, 9, 20, 20], 0), ([20], 0)],
)
def test_only_a_pile_at_the_longest_length_counts(lengths, cut):
    assert at_fixed_length(np.array(lengths), np.ones(len(lengths), bool)).sum() == cut


def test_one_step_is_no_time_limit():
    assert load_dataset(STEPS | {"terminals": np.ones(240)}).terminated.all()


def test_the_estimators_go_by_the_endings_that_training_sees():
    ended = load_dataset(STEPS, columns=Columns(time_limit="none"))
    discounting = Discounting.of(ended, 1.0, 50)
    assert ReturnTable.of_logs(ended, discounting.horizon).value(discounting.weights).value == pytest.approx(20)
    with pytest.raises(TillerError, match="follow no episode past 20 steps"):
        Discounting.of(load_dataset(STEPS), 1.0, 50)


@pytest.mark.parametrize("in_code", [False, True])
def test_a_run_from_before_the_rule_resumes_with_the_endings_that_it_began_with(tmp_path, in_code):
    imitation(path := tmp_path / "log.npz")
    options = {"columns": Columns(time_limit="none"), "updates": 1, "progress": False}
    run = tiller.train(BCConfig(), data=path, out=tmp_path / "run", **options)
    record = json.loads((run.path / "config.json").read_text())
    del record["columns"]["time_limit"], record["columns"]["layout"]
    (run.path / "config.json").write_text(json.dumps(record))
    for updates in (2, 3):
        run = tiller.resume(run.path, updates=updates, data=load_dataset(path) if in_code else None, progress=False)
        assert (run.config["updates"], run.config["fingerprint"]) == (updates, record["fingerprint"])
