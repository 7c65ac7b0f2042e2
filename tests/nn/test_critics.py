import pytest
import torch

import tiller
from tiller import nn
from tiller.core import Box, Discrete, Setup, Specs


def critic(action, **options):
    return nn.QFunction(Setup(specs=Specs(observation=Box((2,)), action=action)), (8,), members=3, **options)


def test_at_action_picks_the_same_indices_for_each_member():
    assert nn.at_action(torch.arange(12).view(2, 2, 3), torch.tensor([2, 0])).tolist() == [[2, 3], [8, 9]]


def test_a_discrete_critic_values_one_action_or_all():
    q, observation = critic(Discrete(4)), torch.randn(2, 2)
    every = q(observation)
    assert every.shape == (3, 2, 4)
    assert torch.equal(q(observation, torch.tensor([3, 1])), every[:, [0, 1], [3, 1]])


def test_samples_of_actions_share_their_observation():
    q, observation, actions = critic(Box((1,), -1, 1)), torch.randn(4, 2), torch.rand(5, 4, 1)
    torch.testing.assert_close(q(observation, actions), torch.stack([q(observation, each) for each in actions], 1))


def test_a_subset_gives_the_values_of_those_members():
    q, observation, action = critic(Box((1,), -1, 1), layer_norm=True), torch.randn(4, 2), torch.rand(4, 1)
    for parameter in q.parameters():
        torch.nn.init.normal_(parameter)
    torch.testing.assert_close(q(observation, action, subset=torch.tensor([2, 0])), q(observation, action)[[2, 0]])


@pytest.mark.parametrize("samples", [2, 4])
def test_samples_of_discrete_actions_are_valued_by_every_member(samples):
    torch.manual_seed(0)
    specs = tiller.core.Specs(observation=tiller.core.Box((3,)), action=tiller.core.Discrete(6))
    critic = tiller.nn.QFunction(tiller.core.Setup(specs=specs, updates=1), (8,))
    observation, actions = torch.randn(5, 3), torch.randint(6, (samples, 5))
    every = critic(observation)
    expected = torch.stack([every[:, range(5), each] for each in actions], 1)
    torch.testing.assert_close(critic(observation, actions), expected)
