import numpy as np
import pytest

from tiller import TillerError
from tiller.core import Box, Discrete, Specs
from tiller.core.specs import MultiDiscrete
from tiller.data import from_steps
from tiller.data.spec_matching import conform_to_specs


def log(actions, **more):
    return from_steps(np.zeros((len(actions), 1)), actions, np.zeros(len(actions)), **more)


def fit(data, action, observation=None):
    return conform_to_specs(data, Specs(observation=observation or Box((1,)), action=action), "the plant")


def test_a_break_in_the_observations_splits_the_episode_and_is_reported():
    data = from_steps([0, 1, 50, 51], [0.5] * 4, [0] * 4, [0, 0, 0, 1], next_observations=[1, 2, 51, 52])
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 2], [False, True])
    assert data.observations.tolist() == [0, 1, 2, 50, 51, 52]
    assert len(data.notes) == 1 and "first row 1," in data.warnings[0]


def test_next_observations_of_another_dtype_make_no_break_and_keep_their_fractions():
    assert from_steps(np.float32([0.1, 0.2]), [0, 0], [0, 0], next_observations=[0.2, 0.3]).episodes == 1
    assert from_steps([0, 1], [0, 0], [0, 0], next_observations=[1, 1.5]).observations.tolist() == [0, 1, 1.5]


def test_a_declared_space_wins_and_only_a_standing_guess_is_reported():
    guessed = log([0, 1, 1])
    assert guessed.specs.action == Discrete(2) and "discrete from 0 to 1" in " ".join(guessed.warnings)
    for data in (log([0, 1, 1], action_spec=Discrete(4)), fit(guessed, Discrete(4))):
        assert data.specs.action == Discrete(4)
        assert data.warnings == tuple(warning for warning in guessed.warnings if "discrete" not in warning)


def test_float_actions_are_continuous_even_when_whole():
    assert log([(20.0, 3.0), (25.0, 4.0)]).specs.action == Box((2,), [20, 3], [25, 4])


def test_statistics_of_a_log():
    statistics = from_steps([[10.0]] * 8, [0] * 8, range(1, 9), [0, 1, 0, 0, 0, 0, 0, 1]).statistics
    assert (statistics.observations[""].mean, statistics.observations[""].std) == (10, 0)
    assert (statistics.returns.min, statistics.returns.max, statistics.longest_episode) == (3, 33, 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": [0, np.nan, 0]}, "rewards is nan at row 1"),
        ({"rewards": np.zeros(10)}, "rewards has 10 rows, but actions has 3"),
        ({"rewards": np.zeros((3, 2))}, "one number a step"),
        ({"observations": {"arm": [[0, 0], [0, 0], [0, np.inf]]}}, r"observations.arm\[1\] is inf at row 2"),
        ({"rewards": ["a", "b", "a"]}, "must hold numbers"),
        ({"observations": [[0], [0, 1], [0]]}, "rows of observations differ in shape"),
        ({"terminated": [0, 2, 0]}, "holds 2 at row 1"),
        ({"next_observations": np.zeros((3, 2))}, "keys and shapes"),
        ({"action_spec": Discrete(2, start=1)}, "hold 0 at row 0"),
        ({"action_masks": [[1, 1], [1, 0], [1, 1]]}, "row 1 is masked as illegal"),
    ],
)
def test_bad_arrays_are_named(change, message):
    with pytest.raises(TillerError, match=message):
        from_steps(**{"observations": np.zeros((3, 1)), "actions": [0, 1, 0], "rewards": np.zeros(3)} | change)


def test_bounds_come_from_the_environment_and_else_from_the_data():
    data = fit(log([(0.5, 3.0), (2.5, 4.0)]), Box((2,), [-2, -np.inf], [2, np.inf]))
    assert data.specs.action == Box((2,), [-2, 3], [2, 4])
    assert "1 of 2 actions lie outside" in " ".join(data.warnings)


def test_an_action_on_a_float32_bound_is_inside_it():
    data = log([0.7, -0.7])
    assert fit(data, Box((1,), np.float32(-0.7), np.float32(0.7))).warnings == data.warnings


@pytest.mark.parametrize(
    ("data", "action", "observation", "message"),
    [
        (log([20, 25]), Box((1,), -2, 2), None, "every action lies outside"),
        (log([(1, 7), (1, 4)]), MultiDiscrete((2, 3), (0, 5)), None, r"hold \[1 4\] at row 1"),
        (log([0.5]), Discrete(2), None, "hold 0.5 at row 0"),
        (log([0]), Discrete(2), Box((3,)), r"shape \(1,\).*shape \(3,\)"),
        (log([0]), Discrete(2), {"arm": Box((1,))}, "one array, but must be"),
        (log([0], action_masks=[[1, 1]]), Discrete(3), None, "action masks"),
        (from_steps(np.ones((1, 4, 4, 3)), [0], [0]), Discrete(2), Box((4, 4, 3), 0, 255, "uint8"), "images of bytes"),
    ],
)
def test_data_that_does_not_fit_is_refused(data, action, observation, message):
    with pytest.raises(TillerError, match=f"does not fit the plant.*{message}"):
        fit(data, action, observation)
