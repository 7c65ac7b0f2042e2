"""Episodes in which each action is a tenth of the observation that it answers, and earns ten times that observation."""

import json

import numpy as np
import pytest

import tiller
from tiller import Columns, TillerError, load_dataset
from tiller.agents import BCConfig
from tiller.core import Discrete

SHIFTS = {"dreamer-v2": (1, 1), "dreamer-v3": (0, 1), "rlds": (0, 0)}


def episode(start, steps, layout, terminal):
    seen, rows = start + np.arange(steps + 1.0), np.arange(steps + 1)
    action, reward = (
        np.roll(np.append(values, 0), shift)
        for values, shift in zip((seen[:-1] / 10, seen[:-1] * 10), SHIFTS[layout], strict=True)
    )
    flags = {"is_first": rows == 0, "is_last": rows == steps, "is_terminal": (rows == steps) & terminal}
    return {"observation": seen[:, None], "action": action[:, None], "reward": reward, **flags}


def save(folder, layout, without=()):
    for number, each in enumerate([episode(1, 3, layout, True), episode(6, 2, layout, False)]):
        np.savez(folder / f"{number}.npz", **{key: each[key] for key in each if key not in without})
    return folder


def require_the_log(data):
    assert data.observations.ravel().tolist() == [1, 2, 3, 4, 6, 7, 8]
    assert data.actions.ravel().tolist() == [0.1, 0.2, 0.3, 0.6, 0.7]
    assert data.rewards.tolist() == [10, 20, 30, 60, 70]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([3, 2], [True, False])


@pytest.mark.parametrize("layout", SHIFTS)
def test_the_padding_gives_the_layout_away(tmp_path, layout):
    require_the_log(data := load_dataset(save(tmp_path, layout)))
    assert any(f"the layout is taken as {layout}" in each for each in data.warnings)
    assert load_dataset(tmp_path, columns=Columns(layout="steps")).steps == 7


def test_without_is_first_there_is_a_warning_whose_advice_works(tmp_path):
    data = load_dataset(save(tmp_path, "dreamer-v2", without=("is_first", "is_last")))
    assert data.steps == 7 and any("use --columns.layout dreamer-v2" in each for each in data.warnings)
    require_the_log(load_dataset(tmp_path, columns=Columns(layout="dreamer-v2")))


def test_is_first_without_padding_is_only_the_start_of_an_episode():
    data = load_dataset({"obs": [1, 2, 3], "action": [0.1, 0.2, 0.3], "reward": [0, 1, 0], "is_first": [1, 0, 1]})
    assert data.actions.ravel().tolist() == [0.1, 0.2, 0.3] and not any("layout" in each for each in data.warnings)


def test_dreamer_s_one_hot_actions_are_discrete():
    actions = np.float32([[0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 0, 1]])
    data = load_dataset({"obs": [1, 2, 3, 4], "action": actions, "reward": [0, 1, 1, 1], "is_first": [1, 0, 0, 0]})
    assert (data.specs.action, data.actions.tolist()) == (Discrete(3), [2, 0, 2])


def test_a_layout_cannot_go_with_next_observations():
    log = {"obs": [1, 2], "next_obs": [2, 3], "action": [0.1, 0.2], "reward": [0, 1]}
    with pytest.raises(TillerError, match="each row is a step"):
        load_dataset(log, columns=Columns(layout="rlds"))


def test_a_run_from_before_layouts_resumes_on_the_rows_that_it_began_with(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    options = {"columns": Columns(layout="steps"), "updates": 1, "progress": False}
    run = tiller.train(BCConfig(), data=save(logs, "dreamer-v2"), out=tmp_path / "run", **options)
    record = json.loads((run.path / "config.json").read_text())
    del record["columns"]["time_limit"], record["columns"]["layout"]
    (run.path / "config.json").write_text(json.dumps(record))
    assert tiller.resume(run.path, updates=2, progress=False).config["fingerprint"] == record["fingerprint"]


def test_zeros_at_both_ends_leave_the_layout_open():
    """Every route starts with move 0, and the last row holds only the final observation."""
    log = {"obs": [0, 1, 2, 3], "action": [0, 1, 2, 0], "reward": [0, 0, 1, 0], "is_first": [1, 0, 0, 0]}
    data = load_dataset({name: values * 5 for name, values in log.items()})
    assert data.actions[:3].tolist() == [0, 1, 2] and any("--columns.layout rlds" in each for each in data.warnings)
