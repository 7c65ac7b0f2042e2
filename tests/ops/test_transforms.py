import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import ops
from tiller.core.errors import TillerError


@given(st.lists(st.floats(-1e30, 1e30, allow_subnormal=False), min_size=1))
def test_symexp_undoes_symlog(numbers):
    x = torch.tensor(numbers, dtype=torch.float64)
    torch.testing.assert_close(ops.symexp(ops.symlog(x)), x, rtol=1e-12, atol=0)


@pytest.mark.parametrize("function", [ops.symlog, ops.symexp])
def test_the_slope_is_one_at_both_zeros(function):
    x = torch.tensor([0.0, -0.0], requires_grad=True)
    assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [1, 1]


def test_geglu_refuses_an_odd_axis():
    with pytest.raises(TillerError, match="even"):
        ops.geglu(torch.zeros(2, 3))
