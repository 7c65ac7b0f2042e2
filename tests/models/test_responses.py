import numpy as np
import pytest

from tiller.models.responses import LONGEST, describe, in_units

TIME = np.arange(LONGEST + 1.0)


def lag(steps, delay=0):
    return 1 - np.exp(-(TIME - delay).clip(0) / steps)


def described(curve):
    return describe(curve * np.array([[0.99], [1], [1.01]]), history=8).response


def test_a_second_lag_is_not_taken_for_dead_time():
    found = described(-2 * (12 * lag(12, 4) - 5 * lag(5, 4)) / 7)
    # (12 exp(-t / 12) - 5 exp(-t / 5)) / 7 = 1 / e at t = 17.8.
    assert (found.gain, found.dead_time, found.time_constant) == pytest.approx((-2, 4, 17.8), abs=0.3)
    # Student's t for two degrees of freedom is 2.92, and the members' deviation is 0.02.
    assert found.gain_high - found.gain == pytest.approx(2.92 * 0.02 * (4 / 3) ** 0.5, rel=0.01)


def test_a_ramp_has_its_slope_in_each_second_as_its_gain():
    found = in_units(described(0.02 * (TIME - 6).clip(0)), gain=5, seconds=10)
    assert (found.kind, found.time_constant) == ("integrates", None)
    assert (found.gain, found.dead_time) == pytest.approx((0.01, 60), rel=0.05)


def test_an_overshoot_is_not_taken_for_the_gain():
    assert described(1 - np.exp(-TIME / 50) * np.cos(TIME / 16)).gain == pytest.approx(1, abs=0.02)


def test_an_inverse_response_is_named_and_counts_as_dead_time():
    found = described(2 * lag(15) - lag(2))  # It is back at 0 after 10.3 steps.
    assert (
        found.inverse and found.gain == pytest.approx(1, abs=0.01) and found.dead_time == pytest.approx(10.3, abs=1.5)
    )


@pytest.mark.parametrize(
    ("curve", "kind"), [(np.expm1(TIME / 20).clip(max=1e9), "does not settle"), (lag(5) / 1000, "no effect")]
)
def test_other_responses_have_no_times(curve, kind):
    found = described(curve)
    assert (found.kind, found.dead_time, found.time_constant) == (kind, None, None)
