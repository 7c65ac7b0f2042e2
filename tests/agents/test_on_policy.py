import dataclasses
import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import tiller
from tiller.agents import PPOConfig, TRPOConfig
from tiller.core import Box, Discrete, Rollouts, Setup, Specs
from tiller.envs import Collector, make_vector_env, specs_from_env
from tiller.training.phases import OnPolicy

SPECS = Specs(observation=Box((1,)), action=Discrete(3))


def build(kind, specs=SPECS, **changes):
    torch.manual_seed(0)
    settings = {"hidden": (8,), "envs": 1, "length": 9, "epochs": 2, "batch_size": 4, "gamma": 0.9, "lam": 1.0}
    return kind(**settings | changes).build(Setup(specs=specs, env_steps=10_000))


def rollout(rewards, **columns):
    """The steps of one environment. By default it sees noise, takes actions 0 and 1 in turn, and always terminates."""
    steps = len(rewards)
    defaults = {
        "observation": torch.randn(steps, 1),
        "next_observation": torch.randn(steps, 1),
        "action": torch.arange(steps) % 2,
        "reward": torch.tensor(rewards).float(),
        "terminated": [True] * steps,
        "truncated": [False] * steps,
        "mask": [True] * steps,
    }
    fields = {name: torch.as_tensor(column)[None] for name, column in (defaults | columns).items()}
    return Rollouts(**fields, extras=fields["action"], state={})


def value_is_the_observation(agent):
    agent.model.value.forward = lambda observation: observation[..., 0]
    return agent


def policy_tensors(agent):
    return {name: tensor.clone() for name, tensor in agent.policy.state_dict().items()}


@pytest.mark.parametrize(("terminated", "target"), [(False, 10), (True, 1)])
def test_a_time_limit_bootstraps_and_the_next_episode_stays_out(terminated, target):
    model = value_is_the_observation(build(PPOConfig)).model
    samples = model.prepare(
        rollout(
            [1, 100, 0],
            observation=[[2.0], [0.0], [0.0]],
            next_observation=[[10.0], [0.0], [0.0]],
            terminated=[terminated, True, True],
            truncated=[True, False, False],
        )
    )
    assert model.scale_return.inverse(samples.target).flatten().tolist() == pytest.approx([target, 100, 0], abs=1e-4)
    # Standardising keeps ratios of differences, and the other two advantages are 100 and 0.
    first, hundred, zero = samples.advantage.flatten().tolist()
    assert 100 * (first - zero) / (hundred - zero) == pytest.approx(target - 2, abs=1e-4)


def test_steps_past_the_budget_are_left_out_and_the_last_real_one_bootstraps():
    model = value_is_the_observation(build(PPOConfig)).model
    batch = rollout(
        [2, 1, 999],
        observation=[[0.0], [2.0], [7.0]],
        next_observation=[[2.0], [10.0], [7.0]],
        terminated=[False] * 3,
        truncated=[False, False, True],
        mask=[True, True, False],
    )
    samples = model.prepare(batch)
    assert model.scale_return.inverse(samples.target)[samples.mask].tolist() == pytest.approx([2 + 0.9 * 10, 10])
    assert model.scale_return.centre == pytest.approx(10.5)
    assert samples.advantage[samples.mask].tolist() == pytest.approx([1, -1])


@pytest.mark.parametrize("steps", [9, 1])
def test_ppo_stays_finite_when_a_step_is_left_over(steps):
    agent = build(PPOConfig)
    before = policy_tensors(agent)
    metrics = agent.update(rollout(list(range(steps)))).metrics
    assert all(tensor.isfinite().all() for tensor in [*agent.state_dict().values(), *metrics.values()])
    assert torch.equal(before["net.layers.1.bias"], agent.policy.net.layers[1].bias) == (steps == 1)


def test_ppo_clips_a_gain_and_never_a_loss():
    agent = build(PPOConfig, clip=0.2)
    samples = agent.model.prepare(rollout([1, -1, 1, -1]))
    ratios, advantages = torch.tensor([[2.0], [2.0], [0.5], [0.5]]), torch.tensor([[1.0], [-1.0], [1.0], [-1.0]])
    loss, _, _ = agent.step(
        dataclasses.replace(samples, log_prob=samples.log_prob - ratios.log(), advantage=advantages)
    )
    assert loss.item() == pytest.approx(-(1.2 - 2 + 0.5 - 0.8) / 4)


@pytest.mark.parametrize("cause", ["every step fails", "no advantage"])
def test_trpo_leaves_the_actor_alone_and_logs_a_rejection(cause):
    agent = build(TRPOConfig, search_steps=3)
    measure, tried = agent.gain_and_kl, []

    def too_far(samples, old):
        gain, kl, choice = measure(samples, old)
        tried.append(old is not None)
        return gain, kl + (old is not None), choice

    if cause == "every step fails":
        agent.gain_and_kl = too_far
    else:
        for parameter in agent.model.value.parameters():
            torch.nn.init.zeros_(parameter)
    before = policy_tensors(agent)
    metrics = agent.update(rollout([1, 0] * 4 if cause == "every step fails" else [0] * 8)).metrics
    assert metrics["rejected"] == 1
    assert sum(tried) == (3 if cause == "every step fails" else 0)
    torch.testing.assert_close(policy_tensors(agent), before, rtol=0, atol=0)


def test_trpo_measures_its_step_over_the_legal_actions():
    agent = build(TRPOConfig, max_kl=0.01, damping=1e-3)
    batch = rollout([5, -5] * 4, observation=torch.zeros(8, 1), action_mask=[[True, True, False]] * 8)

    def chances():
        return agent.policy(torch.zeros(1, 1), torch.tensor([[True, True, False]])).probs[0].tolist()

    old, metrics, new = chances(), agent.update(batch).metrics, chances()
    assert metrics["rejected"] == 0 and new[0] > old[0] and new[2] == 0
    assert metrics["kl"].item() == pytest.approx(sum(old[i] * math.log(old[i] / new[i]) for i in (0, 1)), abs=1e-6)
    assert 0.005 < metrics["kl"] <= 0.01


class Recall(gym.Env):
    """A cue shows on the first of three steps, and the last action earns 1 for repeating it."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([0, self.time / 3]), float(self.time == 3 and action == self.cue), self.time == 3, False, {}


@pytest.mark.parametrize(("memory", "worst", "best"), [(16, 1, 1), (None, 0.3, 0.7)])
def test_only_recurrent_ppo_recalls_a_cue(memory, worst, best, tmp_path):
    # Rollouts of 4 steps split most episodes, so the memory must carry from one to the next.
    sizes = {"hidden": (16,), "envs": 32, "length": 4, "epochs": 3, "batch_size": 128, "memory": memory}
    config = PPOConfig(**sizes, learning_rate=2e-2, gamma=0.9, lam=0.9, clip=0.2, entropy_weight=0.0)
    run = tiller.train(config, env=Recall, env_steps=3200, out=tmp_path, eval_episodes=0, progress=False)
    assert worst <= tiller.eval(tiller.load_policy(run), env=Recall, episodes=64).mean_return <= best


def test_recurrent_ppo_learns_from_the_distributions_that_it_acted_with():
    agent = build(PPOConfig, specs_from_env(Recall), memory=4)
    choose, acted = agent.policy.choice, []
    phase = OnPolicy(Collector(make_vector_env(Recall, 2), agent.policy, 0), 4, 100, torch.device("cpu"))
    phase.advance()  # The next rollout starts within an episode, and crosses into another.
    agent.policy.choice = lambda features, mask: acted.append(features) or choose(features, mask)
    (batch,) = phase.advance()
    agent.model(agent.model.prepare(batch))
    assert batch.state["memory"].all() and batch.terminated[:, :-1].any()
    assert len(acted) == 4 + 2
    for learned in acted[4:]:
        torch.testing.assert_close(learned, torch.stack(acted[:4], 1))
