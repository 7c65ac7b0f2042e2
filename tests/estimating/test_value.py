import numpy as np
import pytest

import tiller
from tiller.estimating.confidence import ValueWithMargin, student
from tiller.estimating.value import Discounting, ReturnTable


def logs(*episodes):
    """Each episode is its rewards, and whether it terminated."""
    rewards = np.concatenate([each for each, _ in episodes]).astype(float)
    last = np.concatenate([np.arange(len(each)) == len(each) - 1 for each, _ in episodes])
    ended = last & np.repeat([end for _, end in episodes], [len(each) for each, _ in episodes])
    return tiller.data.from_steps(rewards[:, None], np.linspace(-1, 1, len(last)), rewards, ended, last & ~ended)


def value(data, gamma, horizon):
    return ReturnTable.of_logs(data, horizon).value(Discounting(gamma, horizon).weights)


def test_the_logs_value_is_the_mean_discounted_return_with_students_interval():
    data = logs(([1], True), ([1, 2], True), ([1, 2, 4], True), ([4], True), ([4, 2], True))
    # The returns are 1 to 5, so the standard error is the root of 2.5 / 5.
    assert value(data, 0.5, 9) == pytest.approx((3, 2.132 * 0.5**0.5), abs=0.005)
    assert value(data, 0.5, 1).value == pytest.approx(2.2)


def test_an_episode_cut_short_goes_on_as_the_others_did():
    assert value(logs(([1], False), ([1, 6], True)), 0.5, 2).value == 4
    assert value(logs(([1], True), ([1, 6], True)), 0.5, 2).value == 2.5


@pytest.mark.parametrize(
    ("episodes", "horizon"),
    [
        ([([1] * 7, False)] * 6, 7),
        ([([1] * 7, True)] * 6, 7),  # A time limit that was logged as a termination.
        ([([1] * 7, False)] * 5 + [([1] * 30, False)], 7),
        ([([1] * length, True) for length in range(1, 7)], 100),
        ([([1] * 300, False)] * 6, 100),
    ],
)
def test_the_horizon_is_as_far_as_both_the_logs_and_the_discount_reach(episodes, horizon):
    assert Discounting.of(logs(*episodes), 0.9, None).horizon == horizon


def test_a_horizon_past_the_logs_is_refused():
    with pytest.raises(tiller.TillerError, match="no episode past 7 steps"):
        Discounting.of(logs(*[([1] * 7, False)] * 6), 0.9, 8)


def test_an_interval_covers_refitting_as_well_as_sampling():
    assert [student(3), student(4), student(30)] == pytest.approx([2.353, 2.132, 1.697], abs=0.01)
    members, steady, jackknifed = np.arange(1.0, 6), np.full(5, 3.0), np.array([3.5, 3.25, 3, 2.75, 2.5])
    assert ValueWithMargin.of(members, steady) == pytest.approx((3, 2.132 * 3**0.5), abs=0.005)
    assert ValueWithMargin.of(members, jackknifed) == pytest.approx((3, 2.132 * 3.5**0.5), abs=0.005)
