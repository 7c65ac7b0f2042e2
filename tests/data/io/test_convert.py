import json
import shutil
import tracemalloc
import types

import h5py
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tiller
from tiller import Columns, TillerError, convert, load_dataset
from tiller.cli import main
from tiller.core import Box, Discrete, MultiDiscrete
from tiller.data import from_steps

NAMES = ["log.tiller", "log.parquet", "log-v0"]
TABLE = "ep,obs_temp,obs_load,action,reward,terminated\n1,20,1,heat,1,0\n1,21,2,cool,2,1\n2,22,3,heat,4,0\n"
OBSERVATIONS = {
    "vector": lambda random, rows: random.normal(size=(rows, 3)).astype(np.float32),
    "one double": lambda random, rows: random.normal(size=(rows, 1)) * 1e9,
    "scalar": lambda random, rows: random.integers(-99, 99, rows),
    "picture": lambda random, rows: random.integers(0, 256, (rows, 32, 32, 3), np.uint8),
    "dict": lambda random, rows: {
        "eye": random.integers(0, 256, (rows, 2, 2, 3), np.uint8),
        "arm": {"Grid": random.normal(size=(rows, 2, 2)), "touch": random.random((rows, 2)) < 0.5},
    },
}
ACTIONS = {
    "guessed bounds": lambda random, rows: {"actions": random.normal(size=(rows, 2))},
    "whole floats": lambda random, rows: {"actions": np.float32(random.integers(0, 2, (rows, 1)))},
    "declared bounds": lambda random, rows: {"actions": random.random((rows, 2)), "action_spec": Box((2,), -1, 2)},
    "ids": lambda random, rows: {"actions": random.integers(5, 7, rows), "action_spec": Discrete(4, 5)},
    "words": lambda random, rows: {"actions": random.choice(["heat", "cool", "1st"], rows)},
    "numbers": lambda random, rows: {"actions": random.choice([10, 30, 70], rows)},
    "several": lambda random, rows: {
        "actions": random.integers(1, 3, (rows, 2)),
        "action_spec": MultiDiscrete((3, 4), (0, 1)),
    },
    "masked": lambda random, rows: {
        "actions": np.zeros(rows, int),
        "action_masks": (random.random((rows, 3)) < 0.5) | [True, False, False],
    },
}
EPISODES = st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=4)


@st.composite
def datasets(draw):
    lengths, ended = zip(*draw(EPISODES), strict=True)
    random, steps = np.random.default_rng(draw(st.integers(0, 999))), sum(lengths)
    last = np.isin(np.arange(steps) + 1, np.cumsum(lengths))
    seen = OBSERVATIONS[draw(st.sampled_from(list(OBSERVATIONS)))](random, steps + 1)
    now, then = (tiller.core.trees.map_tree(lambda leaf, at=at: leaf[at : at + steps], seen) for at in (0, 1))
    return from_steps(
        now,
        rewards=random.normal(size=steps).astype(draw(st.sampled_from(["float32", "float64"]))),
        terminated=last & np.repeat(ended, lengths),
        truncated=last,
        next_observations=then if draw(st.booleans()) else None,
        **ACTIONS[draw(st.sampled_from(list(ACTIONS)))](random, steps),
    )


@pytest.fixture
def table(tmp_path):
    (tmp_path / "log.csv").write_text(TABLE)
    return tmp_path / "log.csv"


@settings(max_examples=80)
@given(data=datasets(), names=st.permutations(NAMES))
def test_any_log_survives_any_chain_of_formats(tmp_path_factory, data, names):
    folder, source = tmp_path_factory.mktemp("chain"), data
    for name in names:
        again = load_dataset(source := convert(source, to=folder / name))
        np.testing.assert_equal(again.arrays, data.arrays)
        assert (again.fingerprint, again.specs, again.action_owner) == (data.fingerprint, data.specs, data.action_owner)


@given(episodes=EPISODES, numbers=st.data())
def test_any_table_reads_back_exactly_from_what_pandas_writes(tmp_path_factory, episodes, numbers):
    number = st.floats(-1e30, 1e30)
    rows = [
        {"episode": e, "step": t, "terminated": ended and t == length - 1}
        | {name: numbers.draw(number) for name in ("obs_a", "obs_b", "action_a", "action_b", "reward")}
        for e, (length, ended) in enumerate(episodes)
        for t in range(length)
    ]
    folder, frame = tmp_path_factory.mktemp("table"), pd.DataFrame(rows)
    mixed = frame.sample(frac=1, random_state=0).sort_values("episode", kind="stable")
    mixed.to_csv(folder / "log.csv.gz")
    mixed.to_csv(folder / "commas.csv", sep=";", decimal=",")
    mixed.to_parquet(folder / "log.parquet")
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, mixed.to_dict("records"))))
    np.savez(folder / "log.npz", **mixed)
    for data in map(load_dataset, [mixed, *folder.iterdir()]):
        assert data.observations.tolist() == frame[["obs_a", "obs_b"]].to_numpy().tolist()
        assert data.actions.tolist() == frame[["action_a", "action_b"]].to_numpy().tolist()
        assert data.rewards.tolist() == frame["reward"].tolist()
        assert list(zip(data.lengths, data.terminated, strict=True)) == episodes


@pytest.mark.parametrize("name", NAMES)
def test_column_names_and_labels_are_kept(table, tmp_path, name):
    data = load_dataset(convert(table, to=tmp_path / name))
    assert (data.specs.observation.names, data.specs.action.labels) == (("obs_temp", "obs_load"), ("cool", "heat"))
    assert data.actions.tolist() == [1, 0, 1]


def test_pandas_reads_the_parquet_file(table, tmp_path):
    frame = pd.read_parquet(convert(table, to=tmp_path / "log.parquet").path)
    assert np.stack(frame["observation"]).tolist() == [[20, 1], [21, 2], [22, 3]]
    assert frame.drop(columns="observation").to_dict("list") == {
        "episode": [0, 0, 1],
        "step": [0, 1, 0],
        "action": ["heat", "cool", "heat"],
        "reward": [1, 2, 4],
        "terminated": [False, True, False],
        "truncated": [False, False, True],
    }


def test_minari_reads_the_minari_dataset(table, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import minari

    done = convert(table, to=tmp_path / "plant" / "log-v0")
    first, second = minari.load_dataset("plant/log-v0", download=False)
    assert (first.actions.tolist(), first.rewards.tolist(), first.terminations.tolist()) == ([1, 0], [1, 2], [0, 1])
    assert (second.observations.tolist(), second.truncations.tolist()) == ([[22, 3], [22, 3]], [True])
    assert "1 truncated episodes repeat the one before" in done.warnings[-1]


def test_the_command_takes_columns_and_prints_json(table, tmp_path, capsys):
    main(["convert", str(table), "--to", str(tmp_path / "out"), "--columns.observation", "*temp", "--json"])
    printed = json.loads(capsys.readouterr().out)
    assert (printed["format"], printed["episodes"], printed["steps"]) == ("store", 2, 3)
    data = load_dataset(tmp_path / "out")
    assert data.observations.tolist() == [[20], [21], [22]] and list(data.warnings) == printed["warnings"]


@pytest.mark.parametrize("name", NAMES)
def test_a_bad_log_leaves_nothing(table, tmp_path, name):
    table.write_text(TABLE + "2,23,four,heat,0,0\n")
    with pytest.raises(TillerError, match="data row 4"):
        convert(table, to=tmp_path / "new" / name)
    assert list(tmp_path.iterdir()) == [table]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()], ids=["full", "ctrl-c"])
def test_a_failure_in_writing_leaves_nothing(table, tmp_path, monkeypatch, name, error):
    def fail(_):
        raise error

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(type(error)):
        convert(table, to=tmp_path / "new" / name)
    assert list(tmp_path.iterdir()) == [table]


def test_refusals_come_before_any_work(table, tmp_path, monkeypatch):
    with pytest.raises(TillerError, match="nothing is overwritten"):
        convert(table, to=table, format="parquet")
    with pytest.raises(TillerError, match=r"does not write \.xlsx"):
        convert(table, to=tmp_path / "log.xlsx")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10))
    with pytest.raises(TillerError, match="the disk has"):
        convert(table, to=tmp_path / "log.tiller")
    assert list(tmp_path.iterdir()) == [table] and table.read_text() == TABLE


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_frames_are_converted_and_sampled_without_being_held(tmp_path):
    steps, size = 6000, 6000 * 64 * 64 * 3
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(observations=np.ones((steps, 64, 64, 3), np.uint8), terminals=np.arange(steps) % 100 == 99)
        file.update(actions=np.zeros(steps), rewards=np.ones(steps))

    def sample():
        data = load_dataset(tmp_path / "log.tiller")
        assert data.warnings and data.statistics and data.fingerprint
        sampler = tiller.data.make_sampler(data, tiller.core.TransitionSampling(batch_size=2, gamma=0.9))
        assert sampler.sample().observation.all()

    assert peak_bytes(lambda: convert(tmp_path / "log.h5", to=tmp_path / "log-v0")) < size / 3
    assert peak_bytes(lambda: convert(tmp_path / "log-v0", to=tmp_path / "log.tiller")) < size / 3
    assert peak_bytes(sample) < size / 20


def test_a_store_trains_as_its_log_does(table, tmp_path):
    def weights(data, out):
        agent = tiller.agents.BCConfig(hidden=(4,), batch_size=2)
        tiller.train(agent, data=data, updates=3, out=tmp_path / out, precision="fp32")
        return {name: each.tolist() for name, each in tiller.load_policy(tmp_path / out).state_dict().items()}

    assert weights(convert(table, to=tmp_path / "log.tiller"), "stored") == weights(table, "plain")


def test_a_store_takes_an_action_space_but_no_columns(table, tmp_path):
    store = convert(table, to=tmp_path / "log.tiller")
    assert load_dataset(store, columns=Columns(action_labels=("heat", "off", "cool"))).actions.tolist() == [0, 2, 0]
    with pytest.raises(TillerError, match="for a table only"):
        load_dataset(store, columns=Columns(reward="profit"))


def test_format_1_of_the_store_as_documented(tmp_path):
    arrays = {"observations": np.float32([[0], [1], [2]]), "actions": np.int64([1, 0]), "rewards": np.float32([1, 2])}
    arrays |= {"lengths": np.int64([2]), "terminated": np.array([False]), "has_final_observation": np.array([True])}
    for name, values in arrays.items():
        np.save(tmp_path / name.replace("observations", "observations-0"), values)
    manifest = {
        "observation": {"type": "box", "shape": [1], "low": None, "high": None, "dtype": "float32", "names": ["temp"]},
        "action": {"type": "discrete", "n": 2, "start": 0, "labels": ["cool", "heat"]},
    }
    manifest |= {"format": 1, "action_owner": None, "fingerprint": "0", "parts": {}, "notes": []}
    manifest |= {"arrays": {name: {"dtype": each.dtype.str, "shape": each.shape} for name, each in arrays.items()}}
    (tmp_path / "tiller-store.json").write_text(json.dumps(manifest))
    data = load_dataset(tmp_path)
    np.testing.assert_equal(data.arrays, arrays)
    assert (data.specs.observation.names, data.specs.action.labels) == (("temp",), ("cool", "heat"))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tiller-store.json", lambda old: old.replace(b'"format": 1', b'"format": 2'), "format 2.*Upgrade"),
        ("tiller-store.json", lambda old: old[:50], "is damaged"),
        ("observations-0.npy", lambda old: old[:-8], "is damaged"),
        ("lengths.npy", lambda old: old[:-8] + np.int64(5).tobytes(), "does not fit the lengths"),
    ],
)
def test_a_damaged_or_newer_store_is_refused(table, tmp_path, name, change, message):
    store = convert(table, to=tmp_path / "log.tiller")
    (path := tmp_path / "log.tiller" / name).write_bytes(change(path.read_bytes()))
    with pytest.raises(TillerError, match=message):
        load_dataset(store)
