import math

import numpy as np
import pytest
import torch

from tiller.agents import IQLConfig
from tiller.core import Box, Discrete, Setup
from tiller.data import from_steps, make_sampler

HALF_LOG_TAU = math.log(2 * math.pi) / 2


def make_constant(network, outputs):
    last = network.net.layers[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor(outputs).view_as(last.bias))


def one_update(spec, actions, *, critics, targets, policy, **changes):
    """Update on two steps, with V = 2 and gamma 0.5. Their targets are 1 + 0.5 * 2 (truncated) and 3 (terminated)."""
    zeros = np.zeros((2, 1))
    data = from_steps(zeros, actions, [1.0, 3.0], [0, 1], [1, 0], next_observations=zeros, action_spec=spec)
    changes = {"standardise_advantages": False} | changes
    config = IQLConfig(hidden=(4,), gamma=0.5, expectile=0.7, inverse_temperature=2, reward_scaling="none", **changes)
    agent = config.build(Setup(specs=data.specs, updates=10, statistics=data.statistics))
    constants = {agent.value: [2.0], agent.critic: critics, agent.target_critic: targets, agent.policy: policy}
    for network, outputs in constants.items():
        make_constant(network, outputs)
    metrics = agent.update(make_sampler(data, agent.sampling)[torch.arange(2)]).metrics
    return agent, {name: value.item() for name, value in metrics.items()}


@pytest.mark.parametrize(("max_weight", "weight"), [(100, math.exp(2)), (5, 5)])
def test_continuous_losses(max_weight, weight):
    _, metrics = one_update(
        Box((1,), -2, 2), [[1.0], [-2.0]], critics=[1, 4], targets=[5, 3], policy=[0], max_weight=max_weight
    )
    assert metrics == pytest.approx(
        {
            "q": 3,  # The lesser target critic, so the advantage is 1.
            "value_loss": 0.7,
            "critic_loss": (1 + 4) / 2 + (4 + 1) / 2,
            "policy_loss": weight * ((0.5**2 + 1**2) / 4 + HALF_LOG_TAU),
        }
    )


def test_discrete_losses():
    _, metrics = one_update(
        Discrete(2, start=5), [5, 6], critics=[[1, 0], [2, 5]], targets=[[3, 7], [4, 0]], policy=[0, math.log(3)]
    )
    assert metrics == pytest.approx(
        {
            "q": (3 + 0) / 2,  # So the advantages are 1 and -2.
            "value_loss": (0.7 * 1 + 0.3 * 4) / 2,
            "critic_loss": (1 + 9) / 2 + (0 + 4) / 2,
            "policy_loss": -(math.exp(2) * math.log(0.25) + math.exp(-4) * math.log(0.75)) / 2,
        }
    )


def test_the_value_learns_from_its_own_loss_alone_and_targets_follow_by_tau():
    agent, _ = one_update(Box((1,), -2, 2), [[1.0], [-2.0]], critics=[1, 4], targets=[5, 3], policy=[0], tau=0.25)
    assert agent.value.net.layers[-1].bias.grad.item() == pytest.approx(-2 * 0.7)
    critic, target = (each.net.layers[-1].bias.flatten() for each in (agent.critic, agent.target_critic))
    torch.testing.assert_close(target, 0.75 * torch.tensor([5.0, 3.0]) + 0.25 * critic)


def test_standardised_advantages_weigh_actions_by_their_place_in_the_batch():
    values = {"critics": [[1, 0], [2, 5]], "targets": [[3, 7], [4, 0]], "policy": [0, math.log(3)]}
    _, metrics = one_update(Discrete(2, start=5), [5, 6], **values, standardise_advantages=True)
    # The advantages 1 and -2 lie one deviation either side of their mean.
    assert metrics["policy_loss"] == pytest.approx(-(math.exp(2) * math.log(0.25) + math.exp(-2) * math.log(0.75)) / 2)
