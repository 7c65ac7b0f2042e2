import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiller.core.errors import TillerError
from tiller.core.runtime.periodic import Periodic, report_interval


def test_report_interval():
    assert [report_interval(total) for total in (1000, 101, 7, 0)] == [10, 2, 1, 1]
    assert report_interval(7, env_steps=10**6) == 1
    assert [report_interval(env_steps=steps, num_envs=4, unroll_length=8) for steps in (3200, 3201)] == [1, 2]
    with pytest.raises(TillerError, match="reports"):
        report_interval(10, 0)


@given(st.integers(1, 10**18), st.integers(1, 1000))
def test_the_interval_is_the_shortest_that_covers_the_run(total, reports):
    interval = report_interval(total, reports)
    assert (interval - 1) * reports < total <= interval * reports


@pytest.mark.parametrize(
    ("period", "expected"), [(1, ["0", "1", "2", "3"]), (2, [None, "1", None, "3"]), (None, [None] * 4)]
)
def test_periodic_passes_arguments_and_results(period, expected):
    assert list(map(Periodic(str, period), range(4))) == expected


def test_periodic_resumes_in_mid_period():
    first, second = Periodic(str, 3), Periodic(str, 3)
    first(1)
    second.load_state_dict(first.state_dict())
    assert [second(2), second(3)] == [None, "3"]


@pytest.mark.parametrize("period", [0, -1, 1.5])
def test_a_bad_period_is_refused(period):
    with pytest.raises(TillerError, match="period"):
        Periodic(str, period)
