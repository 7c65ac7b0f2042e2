import json

import gymnasium as gym
import h5py
import numpy as np
import pytest
from gymnasium import spaces

from tiller import TillerError, load_dataset
from tiller.core import Box, Discrete, MultiDiscrete

PICTURE = spaces.Box(0, 255, (32, 32, 3), np.uint8)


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


def test_door_demonstrations(public_logs):
    folder = public_logs / "minari-door-human/D4RL/door/human-v2"
    data = load_dataset(folder)
    assert (data.episodes, data.steps, data.terminated.sum()) == (25, 6729, 0)
    assert data.returns.mean() == pytest.approx(802.8, abs=0.05)
    assert data.specs.action == Box((28,), -1, 1)
    with h5py.File(folder / "data" / "main_data.hdf5") as file:
        last = file["episode_24/observations"][()]
    np.testing.assert_array_equal(data.observations[-len(last) :], last)
