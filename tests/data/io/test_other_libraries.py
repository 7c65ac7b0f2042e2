"""Two episodes, as LeRobot, imitation and RLlib store them, and in other tables that have a row for each episode."""

import json

import msgpack
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tiller import Columns, TillerError, load_dataset

ROWS = {
    "obs": [[[0.0, 0.5], [1.0, 1.5], [2.0, 2.5]], [[10.0, 10.5], [11.0, 11.5]]],
    "acts": [[[0.25], [-0.5]], [[0.75]]],
    "rews": [[1.0, 2.0], [4.0]],
    "terminal": [True, False],
}
FRAMES = {
    "observation.state": [[0.0, 0.5], [1.0, 1.5], [10.0, 10.5]],
    "observation.image": [{"bytes": b"picture", "path": "a.png"}] * 3,
    "action": [[0.25], [-0.5], [0.75]],
    "episode_index": [0, 0, 1],
    "frame_index": [0, 1, 0],
    "timestamp": [0.0, 0.1, 0.0],
    "next.reward": [1.0, 2.0, 4.0],
    "next.done": [True, True, False],
}


def require_the_steps(data):
    assert data.actions.tolist() == [[0.25], [-0.5], [0.75]]
    assert (data.rewards.tolist(), data.lengths.tolist()) == ([1, 2, 4], [2, 1])
    assert data.terminated.tolist() == [True, False]


def require_the_log(data):
    require_the_steps(data)
    assert data.observations.tolist() == [*ROWS["obs"][0], *ROWS["obs"][1]]


def save_dataset(folder, rows):
    """As `datasets.Dataset.save_to_disk` does, beside a cache that repeats the rows."""
    folder.mkdir(parents=True)
    for name in ("data-00000-of-00001.arrow", "cache-1.arrow"):
        with pa.ipc.new_stream(str(folder / name), pa.table(rows).schema) as stream:
            stream.write_table(pa.table(rows))
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    (folder / "dataset_info.json").write_text("{}")
    return folder


def test_imitation_s_rollouts(tmp_path):
    require_the_log(data := load_dataset(save_dataset(tmp_path / "a", ROWS | {"infos": [["{}", "{}"], ["{}"]]})))
    assert "These are not used: cache-1.arrow." in data.warnings
    assert any("columns are not used: infos" in each for each in data.warnings)
    bare = load_dataset(save_dataset(tmp_path / "b", {name: ROWS[name] for name in ("obs", "acts", "terminal")}))
    assert (bare.has_rewards, bare.lengths.tolist(), len(bare.observations)) == (False, [2, 1], 5)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("log.parquet", lambda path: pq.write_table(pa.table(ROWS), path)),
        ("log.feather", lambda path: pyarrow.feather.write_feather(pa.table(ROWS), path)),
        ("log.jsonl", lambda path: pd.DataFrame(ROWS).to_json(path, orient="records", lines=True)),
    ],
)
def test_a_row_for_each_episode(tmp_path, name, write):
    write(tmp_path / name)
    require_the_log(load_dataset(tmp_path / name))


def test_arrays_whose_first_axis_is_the_episode():
    seen = np.arange(24.0).reshape(2, 4, 3)
    data = load_dataset({"obs": seen, "action": seen[:, :3, :1] / 100, "reward": seen[:, :3, 0], "episode": [7, 8]})
    assert (data.returns.tolist(), data.observations.tolist()) == ([9, 45], seen.reshape(8, 3).tolist())
    assert any("taken as a whole episode" in each for each in data.warnings)


@pytest.mark.parametrize(
    "log",
    [
        {"obs": np.ones((5, 3)), "action": np.ones((5, 2)), "reward": np.ones((5, 2))},
        {"obs": np.ones((5, 2, 3)), "action": np.ones((5, 2)), "reward": np.ones((5, 2)), "step": range(5)},
    ],
    ids=["two objectives", "two agents"],
)
def test_a_reward_with_several_parts_is_no_episode(log):
    with pytest.raises(TillerError, match="'reward'"):
        load_dataset(log)


def test_the_layout_can_be_named_where_it_does_not_show():
    log = {"obs": [[1.0, 2.0, 3.0]] * 2, "action": [[0.1, 0.2]] * 2, "reward": [[1, 2], [3, 4]]}
    assert load_dataset(log, columns=Columns(layout="episodes")).returns.tolist() == [3, 7]


@pytest.mark.parametrize(("more", "columns"), [({"episode": ["a", "b", "c"]}, None), ({}, Columns(episode_length=1))])
def test_episodes_of_one_step_terminate(more, columns):
    data = load_dataset({"obs": [1, 2, 3], "action": [0.1, 0.2, 0.3], "reward": [1, 2, 4]} | more, columns=columns)
    assert (data.returns.tolist(), data.terminated.all()) == ([1, 2, 4], True)


@pytest.mark.parametrize("inner", ["", "data", "data/chunk-000/file-000.parquet"])
@pytest.mark.parametrize("values_a_batch", [1, 1000])
def test_lerobot_without_its_cameras(tmp_path, monkeypatch, inner, values_a_batch):
    monkeypatch.setattr("tiller.data.io.formats.parquet.read._BATCH_VALUES", values_a_batch)
    for folder in ("meta", "data/chunk-000"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "meta/info.json").write_text(json.dumps({"features": {"observation.top": {"dtype": "video"}}}))
    pq.write_table(pa.table({"task_index": [0]}), tmp_path / "meta/tasks.parquet")
    pq.write_table(pa.table(FRAMES), tmp_path / "data/chunk-000/file-000.parquet")
    require_the_steps(data := load_dataset(tmp_path / inner))
    assert data.observations.tolist() == FRAMES["observation.state"]
    left_out = "the picture observation.image, next.done before an episode's last frame."
    assert f"These are not used: {'' if inner else 'the video observation.top, '}{left_out}" in data.warnings


def recorded(episode, start, stop, lookback):
    """The state of a piece of RLlib's `SingleAgentEpisode`, with arrays as msgpack-numpy encodes them."""

    def buffer(name, end):
        return {"data": list(np.array(ROWS[name][episode])[start - lookback : end]), "lookback": lookback}

    def encode(array):
        return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": array.tobytes()}

    state = {"observations": buffer("obs", stop + 1), "actions": buffer("acts", stop), "rewards": buffer("rews", stop)}
    state |= {"id_": f"id{episode}", "t_started": start, "is_terminated": stop == 2, "is_truncated": False}
    return msgpack.packb(state, default=encode)


def test_rllib_s_recorded_episodes_are_put_together_from_their_pieces(tmp_path):
    pieces = [recorded(0, 0, 1, 0), recorded(1, 0, 1, 0), recorded(0, 1, 2, 1)]
    pq.write_table(pa.table({"item": pieces}), tmp_path / "log.parquet")
    require_the_log(load_dataset(tmp_path / "log.parquet"))
    pq.write_table(pa.table({"item": [pieces[0][:-9]]}), tmp_path / "log.parquet")
    with pytest.raises(TillerError, match="not RLlib's record of one agent"):
        load_dataset(tmp_path / "log.parquet")


@pytest.mark.parametrize("content", [b"", b"ARROW1", b"plain text, and no table"])
def test_a_damaged_arrow_file_is_refused(tmp_path, content):
    (tmp_path / "log.arrow").write_bytes(content)
    with pytest.raises(TillerError, match="cannot be read as Arrow"):
        load_dataset(tmp_path / "log.arrow")
