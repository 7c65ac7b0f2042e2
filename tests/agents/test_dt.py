import dataclasses

import numpy as np
import pytest
import torch

import tiller
from tiller.agents import DTConfig
from tiller.core import Box, Discrete, Setup, Step
from tiller.data import from_steps, make_sampler

TORQUE = Box((1,), -2, 2)


def log(*episodes, spec=TORQUE, observation=None):
    """A dataset with these rewards in each episode, and random observations and actions."""
    rng, rewards = np.random.default_rng(0), np.concatenate(episodes).astype(float)
    steps = len(rewards)
    ends = np.isin(np.arange(steps), np.cumsum([len(episode) for episode in episodes]) - 1)
    observations = rng.normal(size=(steps, 2)) if observation is None else np.full((steps, 2), observation)
    actions = rng.uniform(-2, 2, (steps, 1)) if spec is TORQUE else rng.integers(5, 8, steps)
    return from_steps(observations, actions, rewards, ends, action_spec=spec)


def build(data, updates=10, **changes):
    torch.manual_seed(0)
    config = DTConfig(**{"width": 16, "layers": 2, "context": 5, "dropout": 0.0, "return_scale": 1.0} | changes)
    agent = config.build(Setup(specs=data.specs, updates=updates, statistics=data.statistics))
    return agent, make_sampler(data, agent.sampling)


def predict(policy, batch):
    return policy(batch.observation, batch.action, batch.return_to_go, batch.timestep).mode


@torch.no_grad()
def replay(policy, observations, rewards):
    """The actions and returns-to-go (B, T, ...) of acting step by step. Each reward follows its step's action."""
    state, reward, actions, returns = policy.initial_state(len(rewards)), torch.zeros(len(rewards)), [], []
    for t in range(rewards.shape[1]):
        decision = policy.act(Step(observation=observations[:, t], reward=reward), state)
        state, reward = decision.state, rewards[:, t]
        actions.append(decision.action)
        returns.append(state["return_to_go"])
    return torch.stack(actions, 1), torch.stack(returns, 1)


def test_padding_changes_neither_loss_nor_outputs_nor_gradients():
    agent, sampler = build(log([1, 2]))
    window, results = sampler[torch.tensor([1])], []
    assert window.mask.tolist() == [[True, True, False, False, False]]
    for padding in (0, 999):
        fields = ("observation", "action", "reward", "return_to_go", "timestep")
        padded = dataclasses.replace(window, **{name: getattr(window, name).clone() for name in fields})
        for name in fields:
            getattr(padded, name)[~window.mask] = padding
        loss = agent.loss(padded)
        gradients = tiller.optim.flat_gradients(list(agent.policy.parameters()), of=loss)
        assert gradients.isfinite().all() and gradients.any()
        results.append((loss, predict(agent.policy, padded)[window.mask], gradients))
    torch.testing.assert_close(*results)


def test_no_window_is_all_padding_and_the_last_one_is_drawn():
    _, sampler = build(log([1, 2]))
    assert set(sampler.sample().mask.sum(1).tolist()) == {1, 2}


@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_returns_to_go_agree_in_training_and_acting(scale):
    agent, sampler = build(log([2, 0, 5]), return_scale=scale)  # The target defaults to the best return, 7.
    window, expected = sampler[torch.tensor([2])], scale * torch.tensor([[7.0, 5.0, 5.0]])
    torch.testing.assert_close(window.return_to_go[:, :3], expected)
    _, returns = replay(agent.policy, window.observation, torch.tensor([[2.0, 0.0, 5.0]]))
    torch.testing.assert_close(returns, expected)


def test_reset_restores_the_target_and_clears_the_history():
    actor = tiller.Actor(build(log([2, 0, 5]))[0].policy)

    def episode():
        return [actor(np.full(2, t), reward).item() for t, reward in enumerate([0, 2, 0])]

    first, carried_on = episode(), episode()
    actor.reset()
    assert episode() == first != carried_on


def test_returns_to_go_stay_within_their_episode():
    _, sampler = build(log([1, 2], [3, 4, 5, 6, 7, 8]), context=6)
    windows = sampler[torch.tensor([1, 7])]
    assert windows.return_to_go[windows.mask].tolist() == [3, 2, 33, 30, 26, 21, 15, 8]


def test_padding_never_enters_the_statistics():
    agent, _ = build(log([0] * 2, [0] * 6, observation=10.0))
    assert agent.policy.scale_observation(torch.tensor([10.0, 11.0])).tolist() == [0, 1]


def test_timesteps_past_the_longest_episode_count_as_its_last():
    agent, sampler = build(log([1] * 12), context=1, target_mode="constant")
    agent.update(sampler.sample())
    actions = replay(agent.policy, torch.ones(1, 20, 2), torch.ones(1, 20))[0].flatten()
    assert (actions[12:] == actions[11]).all()
    assert actions[10] != actions[11]


def test_the_policy_reaches_bounds_of_two():
    sides = np.tile([[-1.0], [1.0]], (4, 1))
    data = from_steps(sides, 2 * sides, np.zeros(8), np.ones(8), action_spec=TORQUE)
    agent, sampler = build(data, updates=60, context=1, layers=1, learning_rate=1e-2)
    for _ in range(60):
        agent.update(sampler.sample())
    actions, _ = replay(agent.policy, torch.tensor([[[-1.0]], [[1.0]]]), torch.zeros(2, 1))
    assert actions.flatten().tolist() == pytest.approx([-2, 2], abs=0.1)


@pytest.mark.parametrize("spec", [TORQUE, Discrete(3, start=5)], ids=["continuous", "discrete"])
@pytest.mark.parametrize("acting_context", [None, 3, 1])
@pytest.mark.parametrize("target_mode", ["falling", "constant"])
def test_acting_equals_the_training_pass_on_the_same_window(spec, acting_context, target_mode):
    settings = {"acting_context": acting_context, "target_mode": target_mode, "target_return": 3.0}
    policy = build(log([1] * 8, spec=spec), **settings)[0].policy
    observations, rewards = torch.randn(16, 11, 2), torch.randn(16, 11)
    actions, returns = replay(policy, observations, rewards)
    received = rewards.cumsum(1) - rewards
    torch.testing.assert_close(returns, 3 - received * (target_mode == "falling"))
    timesteps = torch.arange(11).expand(16, 11)
    for t in range(11):
        seen = slice(max(t + 1 - (acting_context or 5), 0), t + 1)
        choice = policy(observations[:, seen], actions[:, seen], returns[:, seen], timesteps[:, seen])
        torch.testing.assert_close(actions[:, t], policy.scale_action.inverse(choice.mode[:, -1]))


def test_the_acting_context_cannot_exceed_the_context():
    with pytest.raises(tiller.TillerError, match="acting_context"):
        DTConfig(context=5, acting_context=6)


@pytest.mark.parametrize(("loss", "expected"), [("l1", (0.5 + 1) / 2), ("l2", (0.25 + 1) / 2)])
def test_the_loss_is_the_mean_error_of_scaled_actions_over_real_steps(loss, expected):
    data = from_steps(np.zeros((2, 1)), [[1.0], [-2.0]], [0, 0], [0, 1], action_spec=TORQUE)
    agent, sampler = build(data, loss=loss)
    for parameter in agent.policy.head.parameters():
        torch.nn.init.zeros_(parameter)
    assert agent.loss(sampler[torch.tensor([1])]).item() == pytest.approx(expected)
