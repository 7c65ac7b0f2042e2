import numpy as np
import pytest
import torch

import tiller
from tiller import nn
from tiller.agents import BCConfig, DTConfig
from tiller.core import Box, Discrete, MultiDiscrete, Setup, Specs, Step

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


def setup_for(action):
    torch.manual_seed(0)
    return Setup(specs=Specs(observation=Box((2,)), action=action))


def mask_of(*flags):
    return torch.tensor(flags).bool().expand(200, -1)


@pytest.mark.parametrize("make", [nn.MLPPolicy, lambda setup: nn.RandomPolicy(setup.specs)], ids=["mlp", "random"])
def test_each_of_several_choices_needs_a_legal_value_and_takes_only_those(make):
    policy = make(setup_for(MultiDiscrete((2, 3), (1, 5))))
    assert act(policy, mask_of(0, 1, 1, 0, 1), explore=True).unique(dim=0).tolist() == [[2, 5], [2, 7]]
    assert act(policy, explore=True)[:, 0].unique().tolist() == [1, 2]
    with pytest.raises(tiller.TillerError, match="allows no action"):
        act(policy, mask_of(0, 0, 1, 1, 1))


def test_a_greedy_policy_explores_among_the_legal_actions():
    policy = nn.GreedyPolicy(setup_for(CHOICE), (), dueling=True, epsilon=1.0)
    with torch.no_grad():
        policy.net.layers[0].weight.zero_()
        policy.net.layers[0].bias.copy_(torch.tensor([10.0, 1, 6, 2]))
    assert policy(torch.zeros(1, 2)).tolist() == [[8, 13, 9]]
    assert act(policy, mask_of(1, 0, 1)).unique().tolist() == [7]
    assert act(policy, mask_of(1, 0, 1), explore=True).unique().tolist() == [5, 7]


@pytest.mark.parametrize(("theta", "kept"), [(1.0, 0.0), (0.25, 0.375)])
def test_a_deterministic_policy_keeps_its_noise_in_the_state_and_adds_it_only_when_exploring(theta, kept):
    policy = nn.DeterministicPolicy(setup_for(Box((1,), 2, 6)), (), sigma=0.0, theta=theta)
    for parameter in policy.parameters():
        torch.nn.init.zeros_(parameter)
    step, state = Step(observation=torch.zeros(1, 2), reward=torch.zeros(1)), {"noise": torch.tensor([[0.5]])}
    decision = policy.act(step, state, explore=True)
    assert (decision.action.item(), decision.state["noise"].item()) == (4 + 2 * kept, kept)
    assert policy.act(step, state).action.item() == 4


def test_a_heavily_weighted_entropy_has_the_gradient_of_the_legal_actions_alone():
    logits = torch.tensor([0.0, 1.0, 5.0], requires_grad=True)
    choices = nn.legal_categorical(logits, torch.tensor([True, True, False])), nn.legal_categorical(logits[:2])
    torch.testing.assert_close(*(torch.autograd.grad(100 * choice.entropy(), logits) for choice in choices))


def test_a_policy_of_its_own_draws_acts_by_the_mean_of_what_the_environment_was_sent():
    torch.manual_seed(0)
    specs = Specs(observation=Box((1,)), action=Box((2,), low=0, high=4))
    policy = nn.MLPPolicy(Setup(specs=specs), (), from_own_draws=True).requires_grad_(False)
    policy.net.layers[0].bias.copy_(torch.tensor([3.0, -0.3]))
    policy.log_std.copy_(torch.tensor([-1.0, 0.5]))
    step = Step(observation=torch.zeros(200_000, 1), reward=torch.zeros(200_000))
    sent, best = (policy.act(step, {}, explore=explore).action for explore in (True, False))
    torch.testing.assert_close(best[0], sent.mean(0), atol=0.02, rtol=0)
