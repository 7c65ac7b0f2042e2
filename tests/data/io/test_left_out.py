"""Whatever a reader leaves out, it lists."""

import zipfile

import h5py
import numpy as np

import tiller
from tiller import load_dataset

LOG = {"observations": [[1.0], [2.0]], "actions": [[0.1], [0.2]], "rewards": [1.0, 2.0], "terminals": [0, 1]}


def left_out(log):
    (note,) = (each for each in load_dataset(log).warnings if each.startswith("These are not used: "))
    return set(note.removeprefix("These are not used: ").removesuffix(".").split(", "))


def test_arrays_of_another_length_single_values_and_infos(tmp_path):
    np.savez(tmp_path / "log.npz", **LOG, episode_returns=[3.0], name="plant", infos=np.array([{}, {}]))
    assert left_out(tmp_path / "log.npz") == {"episode_returns", "name", "infos"}
    assert left_out([LOG | {"about": {"seed": 1}}, LOG]) == {"about.seed"}


def test_arrays_beside_imitation_s(tmp_path):
    np.savez(tmp_path / "log.npz", obs=[1, 2], acts=[0.5], indices=np.zeros(0, int), terminal=[True], costs=[1])
    assert left_out(tmp_path / "log.npz") == {"costs"}


def test_arrays_and_groups_of_d4rl(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(LOG | {"infos/qpos": [0, 0], "costs": [0, 0]})
    assert left_out(tmp_path / "log.h5") == {"infos", "costs"}


def test_episodes_past_d3rlpy_s_count(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({f"{name}_0": LOG[name] for name in ("observations", "actions", "rewards")})
        file.update(num_episodes=1, terminated_0=True, version="2.1", actions_1=[0.5])
    assert left_out(tmp_path / "log.h5") == {"actions_1"}


def test_minari_s_infos_and_other_groups(tmp_path):
    tiller.convert(LOG, to=tmp_path / "log-v0")
    with h5py.File(tmp_path / "log-v0/data/main_data.hdf5", "a") as file:
        file.update({"episode_0/infos/success": [0, 0, 1], "episode_0/costs": [0, 0], "notes": 1})
    assert left_out(tmp_path / "log-v0") == {"infos/success", "costs", "notes"}


def test_members_of_an_archive_and_files_beside_hdf5(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update(LOG)
    with zipfile.ZipFile(tmp_path / "log.zip", "w") as archive:
        archive.write(tmp_path / "log.h5", "logs/log.h5")
        archive.writestr("logs/more.h5.gz", "")
    assert any("are not read: logs/more.h5.gz" in each for each in load_dataset(tmp_path / "log.zip").warnings)
    (tmp_path / "log.zip").rename(tmp_path / "log.bak")
    assert any("are not read: log.bak" in each for each in load_dataset(tmp_path).warnings)
