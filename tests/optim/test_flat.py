import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import array_shapes
from hypothesis.strategies import lists
from torch import nn

from tiller.core.errors import TillerError
from tiller.optim import flat_gradients, flat_parameters, set_flat_gradients, set_flat_parameters


@given(lists(array_shapes(min_dims=0, min_side=0), min_size=1, max_size=4))
def test_round_trips_before_any_backward_pass_and_share_no_storage(shapes):
    parameters = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    expected = torch.arange(float(sum(parameter.numel() for parameter in parameters)))
    vector = expected.clone()
    set_flat_parameters(parameters, vector)
    set_flat_gradients(parameters, vector)
    for copy in (vector, flat_parameters(parameters), flat_gradients(parameters)):
        copy.zero_()
    assert torch.equal(flat_parameters(parameters), expected)
    assert torch.equal(flat_gradients(parameters), expected)


def test_order_is_logical_whatever_the_memory_layout():
    layer = nn.Linear(2, 2)
    layer.weight = nn.Parameter(torch.zeros(2, 2).T)
    set_flat_parameters(layer, torch.arange(6.0))
    assert (layer.weight.tolist(), layer.bias.tolist()) == ([[0, 1], [2, 3]], [4, 5])
    assert flat_parameters(layer).tolist() == [0, 1, 2, 3, 4, 5]


def test_unused_and_frozen_parameters_keep_their_place():
    parameters = unused, frozen, used = [nn.Parameter(torch.tensor([value])) for value in (1.0, 2.0, 3.0)]
    frozen.requires_grad_(False)
    assert flat_gradients(parameters, frozen * used**2).tolist() == [0, 0, 12]
    assert flat_gradients(parameters, frozen * 2).tolist() == [0, 0, 0]
    assert used.grad is None
    set_flat_gradients(parameters, torch.ones(3))
    assert (unused.grad, frozen.grad) == (1, None)


def test_the_gradient_can_be_differentiated():
    x = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: flat_gradients([x], (x**3).sum(), create_graph=True), x)
    assert flat_gradients(x, flat_gradients(x, (x**3).sum(), create_graph=True).sum()).tolist() == [6, 12]


@pytest.mark.parametrize("setter", [set_flat_parameters, set_flat_gradients])
@pytest.mark.parametrize("shape", [(2,), (4,), (3, 1)])
def test_a_wrong_length_is_refused(setter, shape):
    with pytest.raises(TillerError, match=r"shape \(3,\)"):
        setter(nn.Linear(2, 1), torch.zeros(shape))


def test_no_parameters_or_no_scalar_is_refused():
    with pytest.raises(TillerError, match="no parameters"):
        flat_parameters(nn.ReLU())
    with pytest.raises(TillerError, match="scalar"):
        flat_gradients(nn.Linear(1, 1), torch.zeros(2))
