import numpy as np
import pytest
import torch

import tiller
from tiller.agents import BCConfig, DTConfig
from tiller.core import Box, Discrete, Setup, Specs, Step

CHOICE = Discrete(3, start=5)


@pytest.fixture(params=[BCConfig(hidden=(8,)), DTConfig(width=8, layers=1, context=2)], ids=["mlp", "transformer"])
def make_policy(request):
    torch.manual_seed(0)
    return lambda action: (
        request.param.build(Setup(specs=Specs(observation=Box((2,)), action=action), updates=1)).policy
    )


def act(policy, mask=None, explore=False):
    step = Step(observation=torch.randn(200, 2), reward=torch.zeros(200), action_mask=mask)
    return policy.act(step, policy.initial_state(200), explore=explore).action


@pytest.mark.parametrize("explore", [False, True])
def test_acting_with_no_legal_action_raises(make_policy, explore):
    mask = torch.ones(200, 3, dtype=torch.bool)
    mask[17] = False
    with pytest.raises(tiller.TillerError, match="allows no action"):
        act(make_policy(CHOICE), mask, explore)
    with pytest.raises(tiller.TillerError, match="allows no action"):
        tiller.Actor(make_policy(CHOICE), explore=explore)(np.zeros(2), action_mask=[0, 0, 0])


def test_only_legal_actions_are_chosen(make_policy):
    policy, legal = make_policy(CHOICE), torch.randint(3, (200,))
    assert torch.equal(act(policy, torch.eye(3, dtype=torch.bool)[legal]), legal + 5)
    assert act(policy, torch.tensor([True, False, True]).expand(200, 3), explore=True).unique().tolist() == [5, 7]


def test_continuous_actions_keep_their_shape_and_bounds_when_exploring(make_policy):
    actions = act(make_policy(Box((2, 2), 2, 6)), explore=True)
    assert actions.shape == (200, 2, 2)
    assert 2 <= actions.min() < actions.max() <= 6
