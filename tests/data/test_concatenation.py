"""Several logs as one."""

import json
import shlex

import h5py
import numpy as np
import pandas as pd
import pytest
import tank

import tiller
from tiller import Columns, TillerError, load_dataset
from tiller.cli import main
from tiller.cli._shared import take_logs
from tiller.core import Box, Discrete
from tiller.data import from_steps


def steps(start):
    seen = start + np.arange(3.0)[:, None]
    return {"observations": seen, "actions": seen / 10, "rewards": seen[:, 0], "terminals": [0, 0, start == 0]}


def save(path, start):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file.update(steps(start))
    elif path.suffix == ".csv":
        table = {name: np.ravel(values) for name, values in steps(start).items()}
        pd.DataFrame(table | {"episode": 0, "step": range(3)}).to_csv(path, index=False)
    else:
        tiller.convert(steps(start), to=path)
    return path


def require_both(data):
    assert data.observations.ravel().tolist() == [0, 1, 2, 5, 6, 7]
    assert (data.returns.tolist(), data.terminated.tolist()) == ([3, 18], [True, False])
    assert (data.specs.action, data.action_owner) == (Box((1,), 0, 0.7), None)


@pytest.mark.parametrize("suffix", [".h5", ".tiller", "-v0", ".parquet"])
def test_a_list_a_pattern_and_a_folder_agree(tmp_path, suffix):
    paths = [save(tmp_path / f"log-{number}{suffix}", start) for number, start in ((2, 0), (10, 5))]
    for log in (paths, tmp_path / "log-*", tmp_path):
        require_both(data := load_dataset(log))
        assert data.locate(4).endswith(f"of {paths[1]}")


def test_listed_tables_do_not_share_their_ids(tmp_path):
    require_both(load_dataset([save(tmp_path / "a.csv", 0), save(tmp_path / "b.csv", 5)]))


def test_formats_mix_and_options_for_tables_reach_only_tables(tmp_path):
    logs = [save(tmp_path / "a.csv", 0), save(tmp_path / "b.h5", 5)]
    require_both(data := load_dataset(logs, columns=Columns(reward="rewards")))
    assert any(each.startswith(f"In {logs[1]}: There is no 'timeouts'") for each in data.warnings)
    require_both(load_dataset([load_dataset(steps(0)), pd.read_csv(save(tmp_path / "c.csv", 5))]))
    rescaled = load_dataset(logs, columns=Columns(action_low=(0,), action_high=(20,), rescale_actions=True))
    assert rescaled.actions.ravel() == pytest.approx([10, 11, 12, 15, 16, 17])


def test_columns_are_matched_by_name():
    one = pd.DataFrame({"obs_x": [1], "obs_y": [2], "action_a": [0.1], "action_b": [7.5], "reward": [0]})
    data = load_dataset([one, one[one.columns[::-1]] * 1.5])
    assert data.observations.tolist() == [[1, 2], [1.5, 3]] and data.specs.observation.dtype == "float64"
    assert data.specs.action.high.tolist() == pytest.approx([0.15, 11.25])


def acting(actions, **more):
    return from_steps(np.ones((len(actions), 1)), actions, np.ones(len(actions)), **more)


@pytest.mark.parametrize(
    ("one", "other", "actions", "spec", "labels"),
    [
        ([0, 1], [1, 2], [0, 1, 1, 2], Discrete(3), ()),
        (["on", "up"], ["off", "on"], [1, 2, 0, 1], Discrete(3), ("off", "on", "up")),
        ([10, 30], [20, 20], [0, 2, 1, 1], Discrete(3), (10, 20, 30)),
        ([10, 30], [0.5, 2.5], [10, 30, 0.5, 2.5], Box((1,), 0.5, 30), ()),
    ],
)
def test_guessed_actions_are_united(one, other, actions, spec, labels):
    data = load_dataset([acting(one), acting(other)])
    assert (data.actions.ravel().tolist(), data.specs.action) == (actions, spec)
    assert getattr(data.specs.action, "labels", ()) == labels


def test_declared_choices_win_and_rewards_need_every_log():
    data = load_dataset([from_steps([[1.0]], [1]), acting([0], action_spec=Discrete(4))])
    assert (data.specs.action, data.has_rewards, data.rewards.tolist()) == (Discrete(4), False, [0, 0])


@pytest.mark.parametrize(
    ("logs", "message"),
    [
        ([acting([0]), from_steps([[1, 2]], [0], [0])], r"have shape \(2,\)"),
        ([acting([0.5]), acting([(0.5, 0.5)])], r"have shape \(2,\)"),
        ([acting([0]), acting([0], action_masks=[[1, 1]])], "only one has action masks"),
        ([acting([0], action_spec=Discrete(2)), acting([0], action_spec=Discrete(3))], "cannot be joined"),
        ([acting(["on"]), acting([0.5])], "none of on"),
        ([pd.DataFrame({name: [1], "action": [0]}) for name in ("obs_x", "obs_y")], "obs_x in one, and obs_y in"),
    ],
)
def test_logs_that_differ_are_refused(logs, message):
    with pytest.raises(TillerError, match=message):
        load_dataset(logs)


def test_a_log_beside_its_own_conversion_is_not_read_twice(tmp_path):
    tiller.convert(save(tmp_path / "log.csv", 0), to=tmp_path / "log.tiller")
    with pytest.raises(TillerError, match=r"holds both \S+log.tiller and \S+log.csv"):
        load_dataset(tmp_path)


def test_a_plant_s_listed_exports_are_one_record(tmp_path):
    tank.write(tmp_path / "plant.csv", tank.rows())
    header, *lines = (tmp_path / "plant.csv").read_text().splitlines(keepends=True)
    for name, part in (("a.csv", lines[:50]), ("b.csv", lines[50:])):
        (tmp_path / name).write_text("".join([header, *part]))
    tiller.init(tmp_path / "plant.csv", to=tmp_path / "task.toml")
    logs = ([tmp_path / "a.csv", tmp_path / "b.csv"], tmp_path / "plant.csv")
    assert len({load_dataset(log, task=tmp_path / "task.toml").fingerprint for log in logs}) == 1


def test_a_run_after_the_logs_stays_an_argument(tmp_path):
    (tmp_path / "config.json").touch()
    assert take_logs(["--data", "a", str(tmp_path), "--json"]) == (["--data=a", str(tmp_path), "--json"], None)
    assert take_logs(["--data=a", "b", "--seed", "1"])[1] == ["a", "b"]


def test_a_later_flag_replaces_the_logs_of_an_earlier_one(tmp_path, caplog):
    one, other = (save(tmp_path / f"{start}.csv", start) for start in (0, 5))
    main(shlex.split(f"train bc --data {one} --agent.hidden 4 --updates 1 --out {tmp_path / 'run'} --data {other}"))
    assert tiller.Run(tmp_path / "run").config["data"] == str(other)
    assert f"A later --data replaces {one}" in caplog.text


def test_train_resume_repeat_and_estimate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = [save(tmp_path / f"{start}.{'h5' if start % 2 else 'csv'}", start).name for start in range(6)]
    logs = " ".join(names)
    for command in (
        f"train bc --data {logs} --columns.reward rewards --agent.hidden 4 --updates 1 --out run",
        "resume run --updates 2",
        f"resume run --updates 3 --data {logs}",
        "train bc --config run --out again",
        f"convert {logs} --to all.tiller",
    ):
        main(shlex.split(command))
    for run in ("run", "again"):
        config = tiller.Run(run).config
        assert config["data"] == [str(tmp_path / name) for name in names]
        assert (config["updates"], config["fingerprint"]) == (3, load_dataset("all.tiller").fingerprint)
    capsys.readouterr()
    main(shlex.split(f"estimate --data {logs} run --gamma 1 --updates 2 --episodes 10 --json"))
    assert json.loads(capsys.readouterr().out)["behaviour_value"] == pytest.approx(10.5)


@pytest.mark.parametrize("suffix", [".csv", ".h5"])
def test_a_log_that_is_listed_twice_is_read_once(tmp_path, suffix):
    one, other = (save(tmp_path / f"{start}{suffix}", start) for start in (0, 5))
    require_both(data := load_dataset([one, one, other, one]))
    assert any("listed more than once" in each and one.name in each for each in data.warnings)
