from pathlib import Path

import h5py
import numpy as np
import pytest

from tiller import Columns, TillerError, load_dataset
from tiller.core import Discrete

D3RLPY = Path(__file__).parent / "d3rlpy"  # Written by d3rlpy itself: see scripts/make_d3rlpy_logs.py.


@pytest.fixture
def write(tmp_path):
    def write(**changes):
        arrays = {"observations": np.zeros((4, 2)), "actions": [0, 1, 2, 1], "rewards": [[1.0], [2], [3], [4]]}
        with h5py.File(tmp_path / "log.h5", "w") as file:
            file.update({k: v for k, v in (arrays | {"terminals": [0, 1, 0, 0]} | changes).items() if v is not None})
        return tmp_path / "log.h5"

    return write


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
        ({"actions": None}, "lacks 'actions'"),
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


def test_a_log_without_timeouts_is_cut_at_the_limit_counted_from_each_episode_s_start(write):
    zeros = np.zeros(9)
    path = write(observations=zeros, actions=zeros, rewards=zeros, terminals=np.arange(9) == 1)
    data = load_dataset(path, columns=Columns(episode_length=3))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3, 3, 1], [True, False, False, False])


def test_next_observations_close_each_episode_and_a_group_is_a_dict(write):
    parts = {"observations/arm": [0, 1, 10, 11], "next_observations/arm": [1, 2, 11, 12], "infos/note": [1, 2]}
    data = load_dataset(write(observations=None, **parts))
    assert data.observations["arm"].tolist() == [0, 1, 2, 10, 11, 12]


def test_continuous_actions_written_by_d3rlpy_2():
    data = load_dataset(D3RLPY / "continuous.h5")
    assert data.observations.tolist() == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    assert data.actions.tolist() == [[-1, -0.75], [-0.5, -0.25], [0, 0.25], [0.5, 0.75], [1, 1.25]]
    assert data.rewards.tolist() == [1, 2, 3, 4, 5]
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3], [True, False])
    assert not data.has_final_observation.any()


def test_tuples_and_discrete_actions_written_by_d3rlpy_2():
    data = load_dataset(D3RLPY / "tuples.h5")
    assert data.observations["0"].ravel().tolist() == list(range(10))
    assert (data.observations["1"].shape, data.observations["1"].dtype) == ((5, 3, 2, 2), np.uint8)
    assert data.observations["1"].ravel().tolist() == list(range(60))
    assert (data.actions.tolist(), data.specs.action) == ([0, 2, 1, 1, 0], Discrete(3))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("rewards_1", [[0], [np.nan], [0]], "rewards is nan at row 1 of episode 1"),
        ("rewards_1", [[0], [0]], "episode 1: rewards has 2 rows, but actions has 3"),
        ("observations_1", np.zeros((3, 4)), r"episode 1: observations has rows of shape \(4,\)"),
        ("num_episodes", 3, "cannot be read as HDF5.*observations_2"),
        ("num_episodes", "two", "cannot be read as HDF5"),
    ],
)
def test_a_bad_d3rlpy_2_episode_is_named(tmp_path, name, values, message):
    (path := tmp_path / "log.h5").write_bytes((D3RLPY / "continuous.h5").read_bytes())
    with h5py.File(path, "a") as file:
        del file[name]
        file[name] = values
    with pytest.raises(TillerError, match=message):
        load_dataset(path)
