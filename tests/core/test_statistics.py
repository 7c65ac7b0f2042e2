import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiller import TillerError
from tiller.core.statistics import Moments


@given(st.lists(st.integers(0, 255), min_size=1), st.sampled_from([np.uint8, np.float32, np.float64]))
def test_moments_match_the_standard_library(values, dtype):
    found = Moments.of(np.array(values, dtype))
    expected = (statistics.fmean(values), statistics.pstdev(values), min(values), max(values))
    assert (found.mean, found.std, found.min, found.max) == pytest.approx(expected)


def test_a_long_float32_column_far_from_zero_keeps_its_deviation():
    found = Moments.of(np.tile(np.float32([[1e6 - 1, 7], [1e6 + 1, 7]]), (20_000, 1)))
    assert (found.mean.tolist(), found.std.tolist()) == ([1e6, 7], [1, 0])


def test_padding_is_left_out():
    found = Moments.of([[[8], [999]], [[12], [10]]], mask=[[1, 0], [1, 1]])
    assert (found.mean.tolist(), found.max.tolist()) == ([10], [12])


@pytest.mark.parametrize(("mask", "message"), [([1], "does not fit"), ([0, 0], "no values")])
def test_an_unusable_mask_is_refused(mask, message):
    with pytest.raises(TillerError, match=message):
        Moments.of([1, 2], mask)
