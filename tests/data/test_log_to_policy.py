"""Faults that users of other libraries have met, followed from the log to the batch or the policy."""

import tracemalloc

import h5py
import numpy as np
import pytest
import torch

import tiller
from tiller import Columns, TillerError, load_dataset
from tiller.cli import main
from tiller.core import Box, Discrete, TransitionSampling
from tiller.data import make_sampler

RESCALED = {"action_low": (0,), "action_high": (10,), "rescale_actions": True}


@pytest.fixture
def clone(tmp_path):
    def clone(log, updates=2, **columns):
        agent = tiller.agents.BCConfig(hidden=(16,), batch_size=8, learning_rate=0.03)
        data = load_dataset(log, columns=Columns(**columns))
        tiller.train(agent, data=data, updates=updates, out=tmp_path / "run", precision="fp32")
        return tiller.load_policy(tmp_path / "run")

    return clone


def table(**columns):
    rows = len(next(iter(columns.values())))
    return {"obs": range(rows), "action": [0.5] * rows, "reward": [0] * rows} | columns


def transitions(log):
    sampler = make_sampler(load_dataset(log), TransitionSampling(batch_size=1, gamma=1.0))
    return sampler[torch.arange(len(sampler))]


def targets(log):
    """With a next value of 10."""
    batch = transitions(log)
    return (batch.reward + 10 * batch.discount).tolist()


@pytest.mark.parametrize("flag", ["terminated", "terminal", "done"])
def test_three_terminal_rows_are_three_episodes(flag):
    log = table(reward=[4, 5, 6], **{flag: [1, 1, 1]})
    assert load_dataset(log).episodes == 3 and targets(log) == [4, 5, 6]


def test_an_unfinished_episode_is_kept_and_a_last_step_leads_to_its_own_end():
    log = table(obs=[0, 1, 10, 11, 12], next_obs=[1, 2, 11, 12, 13], terminal=[0, 1, 0, 0, 0])
    data = load_dataset(log)
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3], [True, False])
    assert transitions(log).next_observation.ravel().tolist() == [1, 2, 11, 12, 13]


def test_both_flags_are_one_ending_without_bootstrap():
    log = table(reward=[3], next_obs=[1], terminated=[1], truncated=[1])
    assert load_dataset(log).episodes == 1 and targets(log) == [3]


def test_a_break_is_reported_and_splits_the_episode():
    data = load_dataset(table(obs=[0, 1, 50, 51], next_obs=[1, 2, 51, 52], terminal=[0, 0, 0, 1]))
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 2], [False, True])
    assert "first row 1, the next observation is not" in data.warnings[0]


def test_a_declared_count_wins_and_a_guess_is_reported(clone):
    log = table(action=[0, 1, 1])
    assert "taken to be discrete from 0 to 1" in " ".join(load_dataset(log).warnings)
    torch.manual_seed(0)
    actor = tiller.Actor(clone(log, action_count=(4,)), explore=True)
    assert {actor([1.0]) for _ in range(100)} == {0, 1, 2, 3}


@pytest.mark.parametrize("labels", [[10, 30], ["heat", "cool"]], ids=str)
def test_the_policy_takes_named_readings_and_answers_with_labels(clone, labels):
    log = {"Room": [15, 25], "load": [1, 1], "action": labels, "reward": [0, 0]}
    actor = tiller.Actor(clone(log, 30, observation=("room", "load")))
    assert [actor({"load": 1, "Room": allocator}) for allocator in (15, 25)] == labels


def test_whole_floats_in_two_columns_are_continuous():
    data = load_dataset({"obs": [0, 1], "action_0": [20.0, 25.0], "action_1": [3.0, 4.0], "reward": [0, 0]})
    assert data.specs.action == Box((2,), [20, 3], [25, 4])


def test_constant_columns_are_reported_and_scale_sanely(clone):
    log = table(obs=[7, 7, 7], action=[0.3] * 3)
    assert "These never change: obs, action." in " ".join(load_dataset(log).warnings)
    policy, seen = clone(log), []
    scaler = next(each for each in policy.modules() if isinstance(each, tiller.nn.ObservationScaler))
    scaler.register_forward_hook(lambda _, __, scaled: seen.append(scaled.item()))
    assert tiller.Actor(policy)([8]) == pytest.approx([0.3]) and seen == [1]


def test_doubles_fortran_order_and_images_all_train(clone):
    seen = {"arm": np.asfortranarray(np.arange(6.0).reshape(3, 2)), "eye": np.ones((3, 64, 64, 3), np.uint8)}
    log = table(action=np.asfortranarray([[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]), obs=seen)
    assert load_dataset(log).observations["eye"].dtype == np.uint8
    assert np.isfinite(tiller.Actor(clone(log))({key: values[0] for key, values in seen.items()})).all()


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ([0, np.nan, 0], "log.npz: column 'reward' holds 'nan' in row 1"),
        (np.zeros(10), "log.npz: reward has 10 rows, but action has 3"),
    ],
)
def test_bad_rewards_are_refused_before_training(tmp_path, rewards, message):
    np.savez(tmp_path / "log.npz", **table(obs=[0, 1, 2], reward=rewards))
    with pytest.raises(TillerError, match=message):
        tiller.train(tiller.agents.BCConfig(), data=tmp_path / "log.npz", updates=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["HDF5", "arrays"])
def test_frames_are_held_once_as_bytes(tmp_path, kind):
    frames, zeros = np.zeros((20_000, 64, 64, 3), np.uint8), np.zeros(20_000)
    log = {"observations": frames, "actions": zeros, "rewards": zeros, "terminals": zeros}
    if kind == "HDF5":
        with h5py.File(tmp_path / "log.h5", "w") as file:
            file.update(log)
        log = tmp_path / "log.h5"
    tracemalloc.start()
    try:
        data = load_dataset(log)
        assert data.warnings and data.statistics.observations == {}
        batch = make_sampler(data, TransitionSampling(batch_size=2, gamma=0.9)).sample()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        (tmp_path / "log.h5").unlink(missing_ok=True)
    assert batch.observation.dtype == torch.uint8 and peak < 1.5 * frames.nbytes


def test_train_prints_the_warnings_that_inspect_gives(tmp_path, caplog):
    (path := tmp_path / "log.csv").write_text("obs,action,reward,note\n7,0,0,a\n7,1,0,b\n")
    main(f"train bc --updates 1 --agent.hidden 4 --data {path} --out {tmp_path / 'run'}".split())
    warnings = tiller.inspect(path).warnings
    assert len(warnings) > 4 and set(warnings) <= set(caplog.messages)


@pytest.mark.parametrize(
    ("logged", "columns", "spec", "actions"),
    [
        ([1.0, 2.0], {}, Discrete(2, 1), [1, 2]),
        ([1, 2], {"action_kind": "continuous"}, Box((1,), 1, 2), [[1], [2]]),
        ([0.5, 1.5], {"action_kind": "discrete"}, Discrete(2, labels=(0.5, 1.5)), [0, 1]),
        (["Heat", "cool"], {"action_labels": ("off", "heat", "cool")}, Discrete(3, 0, ("off", "heat", "cool")), [1, 2]),
        ([0.5, 1.5], {"action_low": (0,)}, Box((1,), 0, 1.5), [[0.5], [1.5]]),
        ([-0.5, 0], RESCALED, Box((1,), 0, 10), [[2.5], [5]]),
        ([-1, 1], RESCALED, Box((1,), 0, 10), [[0], [10]]),
    ],
)
def test_the_action_space_can_be_declared(logged, columns, spec, actions):
    data = load_dataset(table(action=logged), columns=Columns(**columns))
    assert (data.specs.action, data.actions.tolist()) == (spec, actions)


@pytest.mark.parametrize(
    ("logged", "warning"),
    [([0.5, 2.5], "1 of 2 actions lie outside the bounds"), ([-0.99, 1.0], "seem to have been rescaled")],
)
def test_actions_that_do_not_suit_their_bounds_are_reported(logged, warning):
    data = load_dataset(table(action=logged), columns=Columns(action_low=(-2,), action_high=(2,)))
    assert warning in " ".join(data.warnings)


@pytest.mark.parametrize(
    ("logged", "columns", "message"),
    [
        ([0, 4], {"action_count": (4,)}, "hold 4 at row 1"),
        (["heat", "vent"], {"action_labels": ("heat", "cool")}, "at row 1 is 'vent', which is none of heat, cool"),
        (["heat", "cool"], {"action_count": (2,)}, "--columns.action-labels"),
        ([0.5], {"action_low": (0, 0)}, "has 2 values, but an action has 1"),
        ([0], {"action_count": (2,), "action_low": (0,)}, "contradict each other"),
    ],
)
def test_a_declaration_that_does_not_fit_is_refused(logged, columns, message):
    with pytest.raises(TillerError, match=message):
        load_dataset(table(action=logged), columns=Columns(**columns))
