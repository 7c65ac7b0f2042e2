import h5py
import numpy as np

import tiller


def test_demonstrations_are_episodes_in_numeric_order(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        file["mask/train"] = [b"demo_2"]
        for number, dones in ((10, [0, 0]), (2, [0, 1, 1])):
            positions, demo = number + np.arange(len(dones) + 1.0)[:, None], file.create_group(f"data/demo_{number}")
            demo["obs/arm"], demo["next_obs/arm"], demo["states"] = positions[:-1], positions[1:], positions[:-1]
            demo["actions"], demo["rewards"], demo["dones"] = -positions[:-1] / 20, np.float64(dones), dones
    data = tiller.load_dataset(tmp_path / "demos.hdf5")
    assert data.observations["arm"].ravel().tolist() == [2, 3, 4, 5, 10, 11, 12]
    assert data.actions.ravel().tolist() == [-0.1, -0.15, -0.2, -0.5, -0.55]
    assert (data.returns.tolist(), data.terminated.tolist()) == ([2, 0], [True, False])
    assert "These are not used: mask, states." in data.warnings
    assert any("set at 1 steps before" in warning for warning in data.warnings)


def test_keys_can_be_chosen_and_a_real_robot_has_no_rewards(tmp_path):
    with h5py.File(tmp_path / "demos.hdf5", "w") as file:
        for number in range(2):
            seen = {f"obs/{key}": np.ones((2, 1)) for key in ("arm_pos", "arm_vel", "object")}
            file.create_group(f"data/demo_{number}").update(seen | {"actions": [[0.1], [0.2]]})
        file["data/demo_1/obs/late"] = np.ones((2, 1))
    data = tiller.load_dataset(tmp_path / "demos.hdf5", columns=tiller.Columns(observation=("arm_*",)))
    assert (list(data.observations), data.has_rewards, data.lengths.tolist()) == (["arm_pos", "arm_vel"], False, [2, 2])
    assert "These are not used: obs/object, obs/late." in data.warnings
