"""The targets and losses of the agents that learn Q, with networks that give constants."""

import math

import pytest
import torch

from tiller import agents, nn
from tiller.core import Box, Discrete, Replay, Setup, Specs, Transitions, execution_mode

TORQUE = Box((1,), -2, 2)
LN2 = math.log(2)


def build(kind, action, env_steps=0, **changes):
    torch.manual_seed(0)
    specs = Specs(observation=Box((1,)), action=action)
    return kind(hidden=(4,), **changes).build(Setup(specs=specs, updates=10, env_steps=env_steps))


def make_constant(network, outputs):
    last = network.net.layers[-1]
    with torch.no_grad():
        last.weight.zero_()
        last.bias.copy_(torch.tensor(outputs).view_as(last.bias))


def make_linear(critic, *slopes):
    """Each member becomes Q(s, a) = slope * (a + 1)."""
    make_constant(critic, [0.0] * len(slopes))
    first, last = critic.net.layers
    with torch.no_grad():
        first.weight.copy_(torch.tensor([0.0, 1.0]))
        first.bias.fill_(1)
        last.weight[:, 0, 0] = torch.tensor(slopes)


def transitions(action, *, rows=1, discount=0.5, **others):
    """Copies of one transition with reward 1."""
    fields = {"observation": [0.0], "next_observation": [0.0], "reward": 1.0, "steps": 1, "terminated": not discount}
    fields |= {"action": action, "discount": discount, **others}
    return Transitions(**{name: torch.tensor([value] * rows) for name, value in fields.items()})


@pytest.mark.parametrize(
    ("legal", "discount", "target"), [([False, True, True], 0.5, 3), ([False] * 3, 0.0, 1), ([True] * 3, 0.5, 5.5)]
)
@pytest.mark.parametrize("name", ["dqn", "double dqn", "cql"])
def test_q_learning_bootstraps_from_the_best_legal_action(name, legal, discount, target):
    if name == "cql":
        agent = build(agents.CQLConfig, Discrete(3))
    else:
        agent = build(agents.DQNConfig, Discrete(3), dueling=False, double=name != "dqn")
    for network in (agent.policy, agent.learner.target):
        make_constant(network, [9, 2, 4])
    update = agent.update(transitions(0, discount=discount, next_action_mask=legal))
    assert update.metrics["q"] == target
    assert update.errors.tolist() == [9 - target]


@pytest.mark.parametrize(("double", "target"), [(True, 1 + 0.5 * 2), (False, 1 + 0.5 * 9)])
def test_double_q_learning_chooses_with_the_trained_network(double, target):
    agent = build(agents.DQNConfig, Discrete(3), dueling=False, double=double)
    make_constant(agent.policy, [0, 1, 0])
    make_constant(agent.learner.target, [9, 2, 4])
    assert agent.update(transitions(0)).metrics["q"] == target


def test_dqn_explores_less_and_less_and_a_restored_one_carries_on_from_there():
    def fresh():
        replay = Replay(updates_per_step=1)
        return build(agents.DQNConfig, Discrete(3), env_steps=10, exploration=0.2, epsilon=0.1, replay=replay)

    agent, restored, chances = fresh(), fresh(), []
    for _ in range(6):
        restored.load_state_dict(agent.state_dict())
        assert restored.policy.epsilon == agent.policy.epsilon
        chances.append(float(agent.policy.epsilon))
        agent.update(transitions(0))
    assert chances == pytest.approx([1, 0.75, 0.5, 0.25, 0.1, 0.1])
    restored.scheduler.load_state_dict({"steps": torch.tensor(0)})  # As starting from an earlier run does.
    restored.update(transitions(0))
    assert restored.policy.epsilon == 0.1


@pytest.mark.parametrize(
    ("entropy", "legal", "discount", "target"),
    [
        (True, [False, True, True], 0.5, 1 + 0.5 * ((2 + 4) / 2 + 2 * LN2)),
        (False, [False, True, True], 0.5, 1 + 0.5 * (2 + 4) / 2),
        (True, [False] * 3, 0.0, 1),
    ],
)
def test_discrete_sac_target(entropy, legal, discount, target):
    agent = build(agents.SACConfig, Discrete(3), temperature=2, critics=2, target_critics=2, entropy_in_target=entropy)
    make_constant(agent.policy, [0, 0, 0])
    make_constant(agent.critic.target, [[9, 2, 7], [9, 5, 4]])
    assert agent.target(transitions(0, discount=discount, next_action_mask=legal)).item() == pytest.approx(target)


def test_continuous_sac_target():
    agent = build(agents.SACConfig, TORQUE, temperature=2, critics=2, target_critics=2, entropy_in_target=True)
    make_constant(agent.policy, [0, -99])  # The deviation is e^-5, where tanh is as good as straight.
    make_constant(agent.critic.target, [5, 3])
    entropy = math.log(2 * math.pi * math.e) / 2 - 5
    target = agent.target(transitions([0.0], rows=20_000)).mean().item()
    assert target == pytest.approx(1 + 0.5 * (3 + 2 * entropy), abs=0.03)


def test_sac_draws_the_critics_of_each_target():
    agent = build(agents.SACConfig, TORQUE, critics=3, target_critics=2, entropy_in_target=False)
    make_constant(agent.critic.target, [2, 4, 6])
    assert {agent.target(transitions([0.0])).item() for _ in range(30)} == {2, 3}


def test_td3_target_takes_the_lesser_critic_at_the_slow_policys_action():
    agent = build(agents.TD3Config, TORQUE, critics=2, target_noise=0.0)
    make_constant(agent.policy, [-9])
    make_constant(agent.actor.target, [math.atanh(0.5)])
    make_linear(agent.critic.target, 4, 2)
    assert agent.target(transitions([0.0])).item() == pytest.approx(1 + 0.5 * 2 * 1.5)


def test_td3_cuts_off_the_noise_and_then_the_action():
    agent = build(agents.TD3Config, TORQUE)
    make_constant(agent.actor.target, [math.atanh(0.75)])
    actions = agent.actor.smoothed_target(torch.zeros(100, 1), 10.0)
    assert [actions.min().item(), actions.max().item()] == pytest.approx([0.25, 1])


def test_td3_delays_the_policy_and_both_targets():
    agent = build(agents.TD3Config, TORQUE, critics=2, policy_delay=2)
    biases = [network.net.layers[-1].bias for network in (agent.policy, agent.actor.target, agent.critic.target)]
    make_linear(agent.critic.net, 1, 1)
    before = [bias.clone() for bias in biases]
    for due in (False, True):
        agent.update(transitions([0.0]))
        assert [not torch.equal(*pair) for pair in zip(before, biases, strict=True)] == [due] * 3
    assert biases[0] > before[0]  # Q rises with the action.


@pytest.mark.parametrize(("mode", "share"), [("pretrain", 1), ("replay", 0.25)])
@pytest.mark.parametrize("kind", [agents.TD3BCConfig, agents.ReBRACConfig])
def test_penalties_for_leaving_the_logged_actions(kind, mode, share):
    agent = build(kind, TORQUE, target_noise=0.0, policy_penalty=0.4, critic_penalty=2.0, online_penalty=0.25)
    for policy in (agent.policy, agent.actor.target):
        make_constant(policy, [0])
    make_constant(agent.critic.target, [5, 3])
    make_constant(agent.critic.net, [-50, 7])
    with execution_mode(mode):
        target = agent.target(transitions([2.0], next_action=[1.0]))
        loss = agent.improve(torch.zeros(1, 1), torch.tensor([[2.0]]))["policy_loss"]
    assert target.item() == pytest.approx(1 + 0.5 * (3 - share * 2 * 0.5**2))
    assert loss.item() == pytest.approx(share * 0.4 * 1**2 + 50 / 50)


@pytest.mark.parametrize(
    ("others", "penalty"),
    [
        ({}, 0.1269),
        ({"action_mask": [False, True]}, 0),
        ({"return_to_go": -math.inf}, 0.1269),
        ({"return_to_go": 3.0}, math.log(math.exp(3) + math.exp(2)) - 2),
    ],
)
def test_discrete_cql_penalty(others, penalty):
    agent = build(agents.CQLConfig, Discrete(2), penalty=1.0, calibrated="return_to_go" in others)
    make_constant(agent.policy, [0, 2])
    assert agent.update(transitions(1, **others)).metrics["penalty"].item() == pytest.approx(penalty, abs=1e-4)


@pytest.mark.parametrize(("floor", "own"), [(None, 1), (-math.inf, 1), (0.5, 1), (3.0, 3)])
def test_continuous_cql_losses_and_the_floor_of_cal_ql(floor, own):
    agent = build(agents.CQLConfig, TORQUE, penalty=5.0, samples=1, calibrated=floor is not None)
    make_linear(agent.critic.net, 1, 1)
    make_constant(agent.critic.target, [5, 4])
    # The even draw is worth 0.5 and has density 1/2. The policy's two are worth 1, with densities 1 and 2.
    agent.proposals = lambda *choices: (torch.tensor([[[-0.5]], [[0.0]], [[0.0]]]), torch.tensor([[-LN2], [0], [LN2]]))
    batch = transitions([2.0], **({} if floor is None else {"return_to_go": floor}))
    loss, penalty, _ = agent.critic_losses(batch, batch.observation)
    assert loss.item() == pytest.approx(2 * (2 - (1 + 0.5 * 4)) ** 2)
    assert penalty.item() == pytest.approx(5 * 2 * (math.log((2 * math.exp(0.5) + 1.5 * math.exp(own)) / 3) - 2))


def test_each_source_of_cqls_samples_measures_the_same_volume():
    agent = build(agents.CQLConfig, Box((2,), -2, 2), samples=20_000)
    actions, log_densities = agent.proposals(nn.TanhNormal(torch.zeros(1, 2), 1.0))
    assert actions.abs().max() <= 1
    assert (-log_densities).exp().view(2, -1).mean(1).tolist() == pytest.approx([4, 4], rel=0.03)


def test_importance_weights_scale_the_loss_and_not_the_errors():
    agent = build(agents.TD3Config, TORQUE, critics=1)
    make_constant(agent.critic.net, [3])
    make_constant(agent.critic.target, [0])
    update = agent.update(transitions([0.0], weight=0.25))
    assert update.metrics["critic_loss"] == 0.25 * 2**2
    assert update.errors.tolist() == [2]
