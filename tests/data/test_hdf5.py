import tracemalloc

import h5py
import numpy as np
import pytest

from tiller import Columns, TillerError, inspect, load_dataset
from tiller.core import Discrete, TransitionSampling
from tiller.data import make_sampler


@pytest.fixture
def write(tmp_path):
    def write(**changes):
        arrays = {"observations": np.zeros((4, 2)), "actions": [0, 1, 2, 1], "rewards": [[1.0], [2], [3], [4]]}
        with h5py.File(tmp_path / "log.h5", "w") as file:
            file.update({k: v for k, v in (arrays | {"terminals": [0, 1, 0, 0]} | changes).items() if v is not None})
        return tmp_path / "log.h5"

    return write


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean_return"),
    [
        ("hopper/hopper-mixed.hdf5", 586, 201_942, 972.0),
        ("d3rlpy-pendulum/pendulum_v1.1.0.h5", 500, 99_500, -180.5),
        ("d3rlpy-pendulum/pendulum_random_v1.1.0.h5", 500, 99_500, -1223.6),
        ("d3rlpy-cartpole/cartpole_random_v1.1.0.h5", 4512, 99_999, 22.2),
    ],
)
def test_logs_of_other_tools(public_logs, name, episodes, steps, mean_return):
    log = inspect(public_logs / name)
    assert (log.episodes, log.steps, round(log.mean_return, 1)) == (episodes, steps, mean_return)
    if "hopper" in name:
        assert (log.terminated, log.truncated, round(log.max_return)) == (553, 33, 3361)


def test_d4rl_flags_end_episodes_and_an_unflagged_tail_is_kept(write):
    data = load_dataset(write(timeouts=[0.0, 0, 1, 0]))
    assert (data.returns.tolist(), data.terminated.tolist()) == ([3, 3, 4], [True, False, False])
    assert "no end flag" in " ".join(data.warnings)
    assert "no 'timeouts'" in load_dataset(write()).warnings[0]


def test_d3rlpy_ends_come_from_episode_terminals(write):
    data = load_dataset(write(terminals=[1, 1, 0, 0], episode_terminals=[0, 1, 0, 1], discrete_action=True))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 2], [True, False])
    assert data.specs.action == Discrete(3) and "discrete from 0 to 2" in " ".join(data.warnings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": None}, "lacks 'rewards'"),
        ({"rewards": [0, 0, np.nan, 0]}, "log.h5: rewards is nan at row 2"),
        ({"rewards": np.zeros(11)}, "log.h5: rewards has 11 rows, but actions has 4"),
        ({"episode_terminals": [0, 1]}, "episode_terminals has 2 rows"),
        ({"timeouts": [0, 3, 0, 0]}, "timeouts holds 3 at row 1"),
        ({"actions": [b"a"] * 4, "discrete_action": True}, "actions must hold numbers"),
    ],
)
def test_a_bad_file_is_refused_in_its_own_names(write, change, message):
    with pytest.raises(TillerError, match=message):
        load_dataset(write(**change))


def test_columns_and_other_contents_are_refused(write):
    path = write()
    with pytest.raises(TillerError, match="table only"):
        load_dataset(path, columns=Columns(reward="r"))
    path.write_text("not HDF5")
    with pytest.raises(TillerError, match="cannot be read as HDF5"):
        load_dataset(path)


def test_frames_are_held_once_as_bytes(write):
    frames, zeros = np.zeros((2000, 64, 64, 3), np.uint8), np.zeros(2000)
    path = write(observations=frames, actions=zeros, rewards=zeros, terminals=zeros)
    tracemalloc.start()
    try:
        data = load_dataset(path)
        assert data.statistics.observations == {}
        batch = make_sampler(data, TransitionSampling(batch_size=2, gamma=0.9)).sample()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert batch.observation.numpy().dtype == np.uint8 and peak < 1.5 * frames.nbytes
