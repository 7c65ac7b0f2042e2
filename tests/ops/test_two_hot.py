import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import ops
from tiller.core.errors import TillerError


@given(st.lists(st.floats(-1e4, 1e4), min_size=1), st.integers(2, 40), st.sampled_from(["even", "symexp"]))
def test_decoding_undoes_encoding_up_to_the_clamp(numbers, count, spacing):
    x = torch.tensor(numbers, dtype=torch.float64)
    bins = ops.two_hot_bins(-5, 7, count, spacing=spacing, dtype=x.dtype)
    weights = ops.two_hot_encode(x, bins)
    assert weights.min() >= 0
    torch.testing.assert_close(weights.sum(-1), torch.ones_like(x))
    for row in weights:
        used = row.nonzero()
        assert used.max() - used.min() <= 1
    torch.testing.assert_close(ops.two_hot_decode(weights, bins), x.clamp(bins[0], bins[-1]))


def test_two_values_give_two_rows():
    weights = ops.two_hot_encode(torch.tensor([-1.0, 1.0]), ops.two_hot_bins(-1, 1, 3))
    assert weights.tolist() == [[1, 0, 0], [0, 0, 1]]


def test_infinities_clamp_and_nan_is_not_hidden():
    weights = ops.two_hot_encode(torch.tensor([-torch.inf, torch.inf, torch.nan]), ops.two_hot_bins(-1, 1, 3))
    assert weights[:2].tolist() == [[1, 0, 0], [0, 0, 1]]
    assert weights[2].isnan().any()


@pytest.mark.parametrize("count", [254, 255])
def test_uniform_weights_over_symexp_bins_decode_to_exactly_zero(count):
    bins = ops.two_hot_bins(-20, 20, count, spacing="symexp")
    assert bins[-1].item() == pytest.approx(485165194.4)
    assert ops.two_hot_decode(torch.full((count,), 1 / count), bins) == 0


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.two_hot_bins(1, 1, 3), "low < high"),
        (lambda: ops.two_hot_bins(0, 1, 1), "at least 2"),
        (lambda: ops.two_hot_bins(0, 1, 3, spacing="log"), "spacing"),
        (lambda: ops.two_hot_encode(torch.zeros(2), torch.zeros(2, 3)), "vector"),
        (lambda: ops.two_hot_encode(torch.arange(2), torch.arange(3.0)), "floating"),
        (lambda: ops.two_hot_decode(torch.zeros(2, 1), torch.arange(3.0)), "3 bins"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(TillerError, match=cause):
        call()
