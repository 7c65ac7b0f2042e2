import math

import pytest
import torch

from tiller import nn


def slope(temperature, *arguments):
    return torch.autograd.grad(temperature.loss(*arguments), temperature.log)[0].item()


def test_the_weight_rises_only_while_entropy_is_below_the_target():
    temperature = nn.Temperature(target=1.0, initial=0.5)
    assert temperature().item() == 0.5 and not temperature().requires_grad
    assert slope(temperature, torch.tensor([0.0, 1.0])) == -0.5
    assert slope(temperature, torch.tensor([3.0])) == 2


def test_the_loss_never_trains_the_policy():
    entropy = torch.zeros(1, requires_grad=True)
    nn.Temperature(1.0, 0.5).loss(entropy).backward()
    assert entropy.grad is None


@pytest.mark.parametrize(("legal", "target"), [(0, 0), (1, 0), (2, math.log(2) / 2), (9, 1)])
def test_the_target_stays_within_reach_of_the_legal_actions(legal, target):
    assert slope(nn.Temperature(1.0), torch.zeros(1), torch.arange(9)[None] < legal) == pytest.approx(-target)


def test_padding_is_ignored():
    assert slope(nn.Temperature(1.0), torch.tensor([3.0, 99.0]), None, torch.tensor([True, False])) == 2
