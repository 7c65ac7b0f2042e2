"""One small log, written by hand in each format that has named columns."""

import base64
import bz2
import collections
import datetime
import gzip
import json
import lzma
import pickle
import zipfile

import lz4.frame
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tiller import Columns, TillerError, load_dataset

LOG = {
    "episode": [7, 7, 8],
    "obs": [[0.0, 0.5], [1.0, 1.5], [10.0, 10.5]],
    "next_obs": [[1.0, 1.5], [2.0, 2.5], [11.0, 11.5]],
    "action": [0.25, -0.5, 0.75],
    "reward": [1.0, 2.0, 4.0],
    "terminated": [False, True, False],
}
ARRAYS = {name: np.array(values) for name, values in LOG.items()}
STEPS = [dict(zip(LOG, row, strict=True)) for row in zip(*LOG.values(), strict=True)]
LINES = "".join(json.dumps(step) + "\n" for step in STEPS)
CSV = pd.DataFrame(LOG).to_csv(index=False)
EPISODES = [
    {
        "observations": ARRAYS["obs"][rows],
        "next_observations": ARRAYS["next_obs"][rows],
        "actions": ARRAYS["action"][rows],
        "rewards": ARRAYS["reward"][rows],
        "terminals": ARRAYS["terminated"][rows],
    }
    for rows in (slice(2), slice(2, 3))
]
CLOSED = np.array([[0, 0.5], [1, 1.5], [2, 2.5], [10, 10.5], [11, 11.5]])


def require_the_log(data):
    assert data.observations.tolist() == CLOSED.tolist()
    assert data.actions.tolist() == [[0.25], [-0.5], [0.75]]
    assert data.rewards.tolist() == [1, 2, 4]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 1], [True, False])


def packed(value):
    return base64.b64encode(lz4.frame.compress(pickle.dumps(value))).decode()


def batches(pack=lambda values: values.tolist(), wrap=lambda batch: batch):
    """As RLlib writes them: the first episode runs on into the second line."""
    names = {"eps_id": "episode", "actions": "action", "rewards": "reward", "terminateds": "terminated"}
    lines = (
        {"type": "SampleBatch", "obs": pack(ARRAYS["obs"][rows]), "new_obs": pack(ARRAYS["next_obs"][rows])}
        | {theirs: LOG[ours][rows] for theirs, ours in names.items()}
        for rows in (slice(1), slice(1, 3))
    )
    return "".join(json.dumps(wrap(line)) + "\n" for line in lines)


def of_policies(*names):
    return lambda batch: {"type": "MultiAgentBatch", "count": 1, "policy_batches": dict.fromkeys(names, batch)}


def imitation(path):
    steps = {"acts": LOG["action"], "rews": LOG["reward"], "infos": np.array([datetime.date.min] * 3)}
    np.savez(path, obs=CLOSED, indices=[2], terminal=[True, False], **steps)


def zipped(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in {"logs/log.csv": CSV, "__MACOSX/logs/._log.csv": "junk", "README.txt": "hello"}.items():
            archive.writestr(name, text)


def save(path, content):
    if callable(content):
        content(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


FILES = {
    "lists.csv": CSV,
    "numpy.csv": pd.DataFrame({name: list(values) for name, values in ARRAYS.items()}).to_csv(),
    "log.CSV.gz": gzip.compress(CSV.encode()),
    "log.csv.bz2": bz2.compress(CSV.encode()),
    "log.jsonl.xz": lzma.compress(LINES.encode()),
    "log.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "log.zip": zipped,
    "log.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "batches.json": batches(),
    "packed.json": batches(packed),
    "one-policy.json": batches(packed, of_policies("default_policy")),
    "pandas.parquet": lambda path: pd.DataFrame(LOG).to_parquet(path),
    "polars.parquet": lambda path: pl.DataFrame(ARRAYS).write_parquet(path),
    "packed.parquet": lambda path: pq.write_table(pa.table(LOG | {"obs": list(map(packed, ARRAYS["obs"]))}), path),
    "log.npz": lambda path: np.savez_compressed(path, **ARRAYS, episode_returns=[3, 4], name="plant"),
    "imitation.npz": imitation,
    "ordered.pkl": pickle.dumps([collections.OrderedDict(episode) for episode in EPISODES]),
    **{f"protocol-{number}.pkl": pickle.dumps(EPISODES, number) for number in (2, 4, 5)},
}
OBJECTS = {
    "lists": LOG,
    "arrays": ARRAYS,
    "big-endian and Fortran": ARRAYS | {"obs": np.asfortranarray(ARRAYS["obs"].astype(">f8"))},
    "steps": STEPS,
    "episodes": EPISODES,
    "episodes of T + 1 observations": [
        {"obs": CLOSED[:3], "action": [0.25, -0.5], "reward": [1, 2], "terminated": True},
        {"obs": CLOSED[3:], "action": [0.75], "reward": [4], "terminated": False},
    ],
    "pandas": pd.DataFrame(LOG),
    "pandas with an index": pd.DataFrame(LOG).astype({"episode": "category"}).set_index("episode"),
    "polars": pl.DataFrame(LOG),
    "polars of text": pl.DataFrame(LOG).cast({"reward": pl.String, "episode": pl.String}),
    "arrow": pa.table(LOG),
}


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_log(tmp_path, name):
    require_the_log(load_dataset(save(tmp_path / name, FILES[name])))


@pytest.mark.parametrize("name", OBJECTS)
def test_every_kind_of_object_gives_the_same_log(name):
    require_the_log(load_dataset(OBJECTS[name]))


@pytest.mark.parametrize("inner", ["", "part-*.jsonl"])
def test_a_folder_or_a_pattern_is_read_in_numeric_order_and_ids_span_files(tmp_path, inner):
    for number, line in zip((2, 10, 11), LINES.splitlines(), strict=True):
        save(tmp_path / f"part-{number}.jsonl", line)
    save(tmp_path / "_metadata.json", "{}")
    require_the_log(data := load_dataset(tmp_path / inner))
    assert any("--columns.separate-files" in warning for warning in data.warnings)
    assert load_dataset(tmp_path / inner, columns=Columns(separate_files=True)).lengths.tolist() == [1, 1, 1]


def test_files_are_episodes_and_their_columns_go_by_name(tmp_path):
    save(tmp_path / "a.csv", "obs_x,obs_y,action,reward\n1,2,0.5,1\n3,4,0.5,2\n")
    save(tmp_path / "b.csv", "REWARD;OBS_Y;OBS_X;ACTION\n4;6,5;5;0,5\n")
    data = load_dataset(tmp_path)
    assert (data.observations.tolist(), data.returns.tolist()) == ([[1, 2], [3, 4], [5, 6.5]], [3, 4])


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_struct_is_a_dict_observation_and_its_pictures_are_bytes(tmp_path, suffix):
    eye = np.arange(24, dtype=np.uint8).reshape(2, 2, 2, 3)
    steps = [{"obs": {"eye": eye[t].tolist(), "arm": {"angle": t / 2}}, "action": t, "reward": 1} for t in range(2)]
    if suffix == "jsonl":
        save(tmp_path / "log.jsonl", "\n".join(map(json.dumps, steps)))
    else:
        schema = {"obs": pl.Struct({"eye": pl.List(pl.List(pl.List(pl.UInt8))), "arm": pl.Struct({"angle": float})})}
        pl.DataFrame(steps).cast(schema).write_parquet(tmp_path / "log.parquet")
    data = load_dataset(tmp_path)
    np.testing.assert_array_equal(data.observations["eye"], eye, strict=True)
    assert data.observations["arm"]["angle"].tolist() == [0, 0.5]


def test_files_that_are_passed_over_are_reported(tmp_path):
    for name in ("a.csv", "b.txt", "_SUCCESS"):
        save(tmp_path / name, CSV)
    assert load_dataset(tmp_path).warnings[0].startswith("These files are not read: b.txt.")


def test_a_record_array_is_a_table():
    fields = [("obs", np.longdouble, 2), ("action", "U4"), ("reward", int)]
    data = load_dataset(np.array([([1, 2], "on", 3), ([4, 5], "off", 6)], fields))
    assert (data.observations.tolist(), data.actions.tolist(), data.returns.tolist()) == ([[1, 2], [4, 5]], [1, 0], [9])


def test_episode_starts_mark_beginnings():
    data = load_dataset({"obs": [0, 1, 2], "actions": [0, 1, 0], "rewards": [1, 2, 4], "episode_starts": [1, 0, 1]})
    assert data.returns.tolist() == [3, 4]


def test_masks_come_from_a_list_column():
    data = load_dataset({"obs": [0, 1], "action": [0, 2], "reward": [0, 0], "action_mask": [[1, 0, 0], [0, 1, 1]]})
    assert data.specs.action.n == 3 and data.action_masks.tolist() == [[True, False, False], [False, True, True]]


def test_a_frame_s_timestamps_order_its_rows():
    times = pd.to_datetime(["2024-02-01 10:00", "2024-01-31 11:00"]).tz_localize("UTC").rename("time")
    data = load_dataset(pd.DataFrame({"obs": [2, 1], "action": ["on", "off"], "reward": [0, 0]}, index=times))
    assert (data.observations.ravel().tolist(), data.actions.tolist()) == ([1, 2], [0, 1])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"log.docx": "sheet"}, "no file at .* that ends in one of .csv"),
        ({"a.csv": CSV, "b.jsonl": LINES}, r"holds both \S+a.csv and \S+b.jsonl"),
        ({"a.csv": CSV, "b.csv": CSV.replace("action", "valve")}, "b.csv lacks the column 'action'"),
        ({"a.csv": CSV.replace("terminated", "note"), "b.csv": CSV}, "b.csv has a column 'terminated'"),
        ({"a.csv": CSV, "b.csv": CSV.replace("4.0", "four")}, "b.csv: column 'reward' holds 'four' in data row 3"),
        ({"log.csv.gz": gzip.compress(CSV.encode())[:-20]}, "log.csv.gz cannot be unpacked"),
        ({"log.zip": "text"}, "log.zip cannot be unpacked"),
        ({"log.npz": "text"}, "log.npz cannot be unpacked"),
        ({"log.parquet": "text"}, "log.parquet cannot be read as Parquet"),
        ({"log.json": json.dumps(STEPS)}, "line 1 is not a JSON object"),
        ({"log.jsonl": LINES.replace("4.0", "4" * 5000)}, "line 3 holds a number that is too long"),
        ({"log.jsonl": LINES[:-9]}, "line 3 is not JSON"),
        ({"log.jsonl": LINES.replace("[10.0, 10.5]", "[10.0]")}, "in data row 3, where a list of 2 values"),
        ({"log.jsonl": LINES.replace('2.0, "t', '"two", "t')}, "'reward' holds 'two' in data row 2"),
        ({"log.json": batches(wrap=of_policies("red", "blue"))}, "line 1 holds the steps of several agents"),
        ({"log.json": batches(lambda values: packed(values)[:40])}, "log.json, line 1"),
        ({"log.pkl": pickle.dumps(EPISODES)[:-30]}, "log.pkl cannot be unpickled"),
        ({"log.pkl": pickle.dumps(ARRAYS["obs"])}, "a log is a path, a data frame"),
    ],
)
def test_a_bad_file_is_refused_by_its_cause(tmp_path, files, message):
    for name, content in files.items():
        save(tmp_path / name, content)
    with pytest.raises(TillerError, match=message):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("log", "message"),
    [
        (pd.DataFrame(LOG | {"reward": [1, "two", 4]}), "'reward' holds 'two' in row 1"),
        (pl.DataFrame(LOG | {"action": [0.5, None, 0.5]}), "'action' is empty in row 1"),
        ([EPISODES[0], EPISODES[1] | {"rewards": [1, 2]}], "episode 1: rewards has 2 rows, but actions has 1"),
        ([], "is empty"),
        (pd.Series([1, 2]), "is of type Series"),
        (ARRAYS | {"reward": np.ma.masked_equal([1, -999, 4], -999)}, "'reward' holds 'nan' in row 1"),
    ],
)
def test_a_bad_object_is_refused_by_its_cause(log, message):
    with pytest.raises(TillerError, match=message):
        load_dataset(log)


class Reminder:
    """Unpickling one calls `print`."""

    def __reduce__(self):
        return print, ("called",)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("log.pkl", pickle.dumps([EPISODES[0] | {"note": Reminder()}])),
        ("log.json", batches(lambda _: packed(Reminder()))),
        ("log.npz", lambda path: np.savez(path, **ARRAYS, note=np.array([Reminder()] * 3))),
    ],
    ids=["pickle", "packed column", "NPZ"],
)
def test_pickled_content_may_hold_arrays_and_plain_containers_only(tmp_path, capsys, name, content):
    with pytest.raises(TillerError, match=r"names builtins\.print, and only NumPy arrays and plain containers"):
        load_dataset(save(tmp_path / name, content))
    assert not capsys.readouterr().out
