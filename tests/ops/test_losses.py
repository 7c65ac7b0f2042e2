import math

import pytest
import torch

from tiller import ops
from tiller.core.errors import TillerError


def test_expectile_loss_weighs_the_two_sides():
    assert ops.expectile_loss(torch.tensor([-2.0, 0, 2]), 0.75).tolist() == [1, 0, 3]


def test_quantile_loss_weighs_the_two_sides():
    difference = torch.tensor([-2.0, 0.5, 2])
    assert ops.quantile_loss(difference, 0.75).tolist() == [0.5, 0.375, 1.5]
    assert ops.quantile_loss(difference, 0.75, huber=1).tolist() == [0.375, 0.09375, 1.125]
    assert ops.quantile_loss(difference, torch.tensor([0, 0.5, 1])).tolist() == [2, 0.25, 2]


@pytest.mark.parametrize("loss", [ops.expectile_loss, ops.quantile_loss])
def test_a_perfect_prediction_has_no_gradient(loss):
    difference = torch.zeros((), requires_grad=True)
    assert torch.autograd.grad(loss(difference, 0.7), difference)[0] == 0


def test_advantage_weights_are_capped_without_overflow():
    advantages = torch.tensor([-1e30, 0, 1, 1e30], requires_grad=True)
    weights = ops.advantage_weights(advantages, inverse_temperature=3, max_weight=100)
    assert weights.tolist() == [0, 1, pytest.approx(math.exp(3)), 100]
    assert torch.autograd.grad(weights.sum(), advantages)[0].tolist() == pytest.approx([0, 3, 3 * math.exp(3), 0])


def test_masked_mean_ignores_masked_entries():
    values = torch.tensor([1, torch.nan, 3, torch.inf], requires_grad=True)
    mean = ops.masked_mean(values, torch.tensor([True, False, True, False]))
    assert mean == 2
    assert torch.autograd.grad(mean, values)[0].tolist() == [0.5, 0, 0.5, 0]
    assert ops.masked_mean(values, torch.zeros(4)) == 0


def test_masked_mean_does_not_overflow_in_half_precision():
    assert ops.masked_mean(torch.full((100_000,), 2, dtype=torch.float16), torch.ones(100_000)) == 2


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.expectile_loss(x, 1.5), "expectile"),
        (lambda x: ops.quantile_loss(x, -0.1), "quantile"),
        (lambda x: ops.quantile_loss(x, x[:, None]), "shapes"),
        (lambda x: ops.quantile_loss(x, 0.5, huber=-1), "huber"),
        (lambda x: ops.advantage_weights(x, inverse_temperature=1, max_weight=0), "max_weight"),
        (lambda x: ops.masked_mean(x, x[:, None]), "shapes"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(TillerError, match=cause):
        call(torch.zeros(3))
