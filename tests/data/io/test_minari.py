import json
import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

from tiller import TillerError, convert, load_dataset
from tiller.core import Discrete, MultiDiscrete

PICTURE = spaces.Box(0, 255, (32, 32, 3), np.uint8)
STORAGES = pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Has the minari package write episodes, in which observation t of episode e is `observe(10 * e + t)`."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    def write(lengths=(2, 3), space=None, observe=np.float32, infos=lambda length: {}, **storage):
        (folder := tmp_path / "log-v0").mkdir()
        space = spaces.Box(-np.inf, np.inf, ()) if space is None else space
        store = MinariStorage.new(folder / "data", space, spaces.Discrete(4, start=5), **storage)
        store.update_episodes(
            EpisodeBuffer(
                observations=observe(10 * number + np.arange(length + 1)),
                actions=[5 + t % 2 for t in range(length)],
                rewards=[float(number)] * length,
                terminations=[False] * (length - 1) + [number % 2 == 0],
                truncations=[False] * (length - 1) + [True],
                infos=infos(length),
            )
            for number, length in enumerate(lengths)
        )
        return folder

    return write


def pictures(counts):
    return np.broadcast_to(counts.astype(np.uint8)[:, None, None, None], (len(counts), 32, 32, 3))


def edit_metadata(folder, **changes):
    path = folder / "data" / "metadata.json"
    merged = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in merged.items() if value is not None}))


@pytest.mark.parametrize("inner", ["", "data", "data/main_data.hdf5"])
def test_episodes_keep_their_final_observation_and_declared_spaces(write, inner):
    data = load_dataset(write() / inner)
    assert data.observations.tolist() == [0, 1, 2, 10, 11, 12, 13]
    assert data.actions.tolist() == [5, 6, 5, 6, 5]
    assert data.terminated.tolist() == [True, False]
    assert data.has_final_observation.all()
    assert data.specs.action == Discrete(4, 5)
    assert data.warnings == ()


def test_episodes_are_ordered_by_number(write):
    assert load_dataset(write(lengths=[1] * 12)).returns.tolist() == list(range(12))


def test_dicts_raw_images_and_masks_in_the_observation(write):
    def observe(counts):
        masks, dials = np.tile(np.int8([1, 1, 0, 1]), (len(counts), 1)), np.stack([counts, counts % 2], 1)
        return {"eye": pictures(counts), "action_mask": masks, "dials": dials}

    space = spaces.Dict(eye=PICTURE, action_mask=spaces.MultiBinary(4), dials=spaces.MultiDiscrete([20, 2]))
    data = load_dataset(write(space=space, observe=observe, jpeg_encoding=False))
    assert data.observations["eye"].dtype == np.uint8
    assert data.observations["eye"][:, 5, 5, 1].tolist() == [0, 1, 2, 10, 11, 12, 13]
    assert data.specs.observation["dials"] == MultiDiscrete((20, 2), (0, 0))
    assert data.action_masks.tolist() == [[True, True, False, True]] * 7


def test_the_environment_on_record_is_never_made(write, monkeypatch):
    folder = write()
    edit_metadata(folder, env_spec=gym.spec("CartPole-v1").to_json())
    monkeypatch.setattr(gym, "make", lambda *_, **__: pytest.fail("an environment was made"))
    assert load_dataset(folder).episodes == 2
    edit_metadata(folder, observation_space=None)
    with pytest.raises(TillerError, match="observation_space"):
        load_dataset(folder)


@pytest.mark.parametrize(
    ("arguments", "metadata", "message"),
    [
        ({}, {"total_episodes": 3}, "holds 2 episodes"),
        ({}, {"observation_space": '{"type": "Tuple", "subspaces": []}'}, "Tuple space"),
        ({"observe": lambda counts: np.float32(counts[:-1])}, {}, "episode_0: observations has 2 rows; 2 steps need 3"),
        ({"observe": lambda counts: np.where(counts == 12, np.nan, counts)}, {}, "episode_1: observations is nan"),
        (
            {"infos": lambda length: {"action_mask": np.tile([1, 0, 1, 1], (length + 1, 1))}},
            {},
            "1 of episode 0 is masked",
        ),
    ],
)
def test_refusals(write, arguments, metadata, message):
    folder = write(**arguments)
    edit_metadata(folder, **metadata)
    with pytest.raises(TillerError, match=message):
        load_dataset(folder)


def test_a_flag_inside_an_episode_is_reported(write):
    folder = write()
    with h5py.File(folder / "data" / "main_data.hdf5", "a") as file:
        file["episode_1/terminations"][0] = True
    data = load_dataset(folder)
    assert data.lengths.tolist() == [2, 3]
    assert "1 end flags" in data.warnings[0]


@STORAGES
def test_every_storage_reads_as_minari_reads_it(write, data_format):
    def observe(counts):
        grid = np.float32(counts[:, None, None] + np.arange(6).reshape(2, 3) / 8)
        return {"grid": grid, "pair": (counts % 3, np.float64(counts[:, None]) / 4)}

    pair = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 9, (1,), np.float64)])
    folder = write(
        space=spaces.Dict(grid=spaces.Box(0, 99, (2, 3)), pair=pair), observe=observe, data_format=data_format
    )
    from minari.dataset.minari_storage import MinariStorage

    data, theirs = load_dataset(folder), list(MinariStorage.read(folder / "data").get_episodes(range(2)))
    for ours, pick in [
        (data.observations["grid"], lambda episode: episode["observations"]["grid"]),
        (data.observations["pair"]["0"], lambda episode: episode["observations"]["pair"][0]),
        (data.observations["pair"]["1"], lambda episode: episode["observations"]["pair"][1]),
        (data.actions, lambda episode: episode["actions"]),
        (data.rewards, lambda episode: episode["rewards"]),
    ]:
        np.testing.assert_array_equal(ours, np.concatenate([pick(episode) for episode in theirs]), strict=True)
    assert data.observations["grid"][4].tolist() == [[11, 11.125, 11.25], [11.375, 11.5, 11.625]]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3], [True, False])


@STORAGES
@pytest.mark.parametrize("noisy", [False, True], ids=["frames of one size", "frames of many sizes"])
def test_jpeg_frames_decode_as_minari_decodes_them(write, data_format, noisy):
    def observe(counts):
        noise = np.random.default_rng(0).integers(0, 99, (len(counts), 32, 32, 3), np.uint8)
        return pictures(counts) + noise if noisy else pictures(0 * counts + 50)

    folder = write(space=PICTURE, observe=observe, data_format=data_format)
    from minari.dataset.minari_storage import MinariStorage

    theirs = [episode["observations"] for episode in MinariStorage.read(folder / "data").get_episodes(range(2))]
    edit_metadata(folder, jpeg_encoding=None)
    np.testing.assert_array_equal(load_dataset(folder).observations, np.concatenate(theirs), strict=True)


def test_text_in_a_dict_is_left_out_and_reported(write):
    space = spaces.Dict(level=spaces.Box(0, 99, ()), mission=spaces.Text(9))
    data = load_dataset(write(space=space, observe=lambda t: {"level": np.float32(t), "mission": ["go"] * len(t)}))
    assert list(data.observations) == ["level"] and data.warnings == ("'mission' is text, and is left out.",)


def test_old_datasets_keep_their_metadata_in_the_hdf5_file(write):
    folder = write() / "data"
    with h5py.File(folder / "main_data.hdf5", "a") as file:
        file.attrs.update(json.loads((folder / "metadata.json").read_text()))
    (folder / "metadata.json").unlink()
    assert load_dataset(folder).lengths.tolist() == [2, 3]


def test_an_id_is_downloaded_once_by_minari_and_then_found_under_its_root(write, monkeypatch):
    asked = []
    monkeypatch.setattr("minari.download_dataset", lambda name: (asked.append(name), write()))
    assert load_dataset("log-v0").steps == load_dataset("log-v0").steps == 5
    assert asked == ["log-v0"]


def test_a_download_that_cannot_happen_says_why(write, monkeypatch, tmp_path):
    def refuse(name):
        raise ConnectionError("no route")

    monkeypatch.setattr("minari.download_dataset", refuse)
    with pytest.raises(TillerError, match="could not download it: no route"):
        load_dataset("D4RL/door/human-v2")
    with pytest.raises(TillerError, match=r"There is no file at \S+-v0.$"):
        load_dataset(tmp_path / "mistyped-v0")
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(TillerError, match=r"pip install '\.\[minari\]'"):
        load_dataset("D4RL/door/human-v2")


@pytest.mark.parametrize("name", ["plant", "my plant-v0", "a/plant-v0"])
def test_a_name_that_would_break_minari_s_listing_is_refused_in_its_folder(tmp_path, monkeypatch, name):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    import minari

    log = {"obs": [1.0, 2.0], "action": [0.1, 0.2], "reward": [0, 1]}
    with pytest.raises(TillerError, match="end the name in a version"):
        convert(log, to=tmp_path / name, format="minari")
    convert(log, to=tmp_path / "ours/plant-v0")
    assert list(minari.list_local_datasets()) == ["ours/plant-v0"]
