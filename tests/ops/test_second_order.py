import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import ops
from tiller.core.errors import TillerError


@given(st.integers(0, 1000), st.integers(1, 8), st.sampled_from([1e-12, 1, 1e12]))
def test_conjugate_gradient_solves_each_row_at_any_scale(seed, size, scale):
    torch.manual_seed(seed)
    root, b = torch.randn(3, size, size).double(), scale * torch.randn(3, size).double()
    matrix = root @ root.mT + torch.eye(size)
    x = ops.conjugate_gradient(lambda v: (matrix @ v[..., None])[..., 0], b, iterations=30, tolerance=1e-10)
    torch.testing.assert_close(x / scale, torch.linalg.solve(matrix, b) / scale)


@pytest.mark.parametrize("curvature", [0, -1, 1e-44, torch.nan, torch.inf])
def test_bad_curvature_or_a_zero_gradient_gives_zero_and_spares_other_rows(curvature):
    b, diagonal = torch.tensor([[1.0, 1], [0, 0], [2, 4]]), torch.tensor([[curvature], [1.0], [2]])
    assert ops.conjugate_gradient(lambda v: diagonal * v, b).tolist() == [[0, 0], [0, 0], [1, 2]]


def test_late_bad_curvature_keeps_the_progress_made():
    x = ops.conjugate_gradient(lambda v: torch.tensor([3.0, -1]) * v, torch.ones(2))
    assert x.tolist() == [1, 1]


def test_products_match_the_full_hessian():
    def function(x):
        return (x[:4].sin().sum() * x[4:].square().sum()).tanh()

    x = torch.linspace(-0.5, 0.9, 6, dtype=torch.float64)
    parts = [x[:4].view(2, 2).clone().requires_grad_(), x[4:].clone().requires_grad_()]
    product = ops.hessian_vector_product(function(torch.cat([parts[0].flatten(), parts[1]])), iter(parts), damping=0.1)
    identity = torch.eye(6, dtype=x.dtype)
    with torch.no_grad():
        columns = torch.stack([product(v) for v in identity])
    torch.testing.assert_close(columns, torch.autograd.functional.hessian(function, x) + 0.1 * identity)
    assert all(part.grad is None for part in parts)


def test_frozen_unused_and_linear_parameters_have_no_curvature():
    curved, linear, unused, frozen = (torch.ones(1, requires_grad=i < 3) for i in range(4))
    product = ops.hessian_vector_product((frozen * curved**2 + linear).sum(), [curved, linear, unused, frozen])
    assert product(torch.ones(4)).tolist() == [2, 0, 0, 0]
    assert ops.hessian_vector_product(linear.sum(), [linear])(torch.ones(1)) == 0


def test_wrong_shapes_are_refused():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(TillerError, match="scalar"):
        ops.hessian_vector_product(x, [x])
    with pytest.raises(TillerError, match="shapes"):
        ops.hessian_vector_product(x.sum(), [x])(torch.ones(2))
    with pytest.raises(TillerError, match="shapes"):
        ops.conjugate_gradient(lambda v: v[:, None], x)
