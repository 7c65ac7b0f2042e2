"""Deep Q-learning (Mnih et al., 2015), with double targets, a dueling head and n-step returns."""

from dataclasses import field
from typing import ClassVar

import torch

from tiller import nn, optim
from tiller.agents._td import QLearner, Rewards
from tiller.core import (
    Count,
    Discrete,
    Positive,
    PositiveShare,
    Presets,
    Replay,
    Setup,
    Share,
    Transitions,
    Update,
    require_actions,
    settings,
)


@settings
class DQNConfig:
    """Deep Q-learning."""

    hidden: tuple[Count, ...] = (256, 256)
    """The width of each hidden layer."""
    batch_size: Count = 128
    """Transitions in each update."""
    learning_rate: Positive = 5e-4
    """Adam's rate at first. It falls to zero along a cosine over the budget."""
    gamma: Share = 0.99
    """The discount for each step."""
    n_step: Count = 3
    """Steps of real reward before a target bootstraps."""
    tau: PositiveShare = 0.01
    """How far the target network moves in each update."""
    double: bool = True
    """Choose a target's action with the trained network, and value it with the target network."""
    dueling: bool = True
    """Learn the state's value apart from each action's advantage."""
    epsilon: Share = 0.05
    """The chance of a random action, once it has fallen from 1."""
    exploration: PositiveShare = 0.2
    """The share of the budget over which that chance falls."""
    reward_scaling: nn.RewardScaling = "unit-free"
    """Fitted to the logs. unit-free takes out the rewards' unit, and their offset too if no episode terminates."""
    replay: Replay = field(default_factory=lambda: Replay(updates_per_step=0.5))

    stored_settings: ClassVar = ("reward_scaling",)
    earlier_defaults: ClassVar = {"reward_scaling": "none"}
    needs: ClassVar = {"logs": ("reward_scaling",), "online": ("epsilon", "exploration")}
    presets: ClassVar[Presets] = {
        "classic-control": {
            "hidden": (128, 128),
            "learning_rate": 1e-3,
            "gamma": 0.995,
            "n_step": 20,
            "replay": {"envs": 4, "updates_per_step": 0.25},
        }
    }

    def build(self, setup: Setup) -> "DQN":
        return DQN(self, setup)


class DQN:
    """Learns the value of each action under the greedy policy."""

    def __init__(self, config: DQNConfig, setup: Setup) -> None:
        require_actions(setup.specs, "dqn", Discrete)
        self.config = config
        epsilon = 1.0 if setup.env_steps else config.epsilon
        rewards = Rewards(config.reward_scaling, config.gamma, setup)
        self.policy = nn.GreedyPolicy(setup, config.hidden, dueling=config.dueling, epsilon=epsilon)
        self.learner = QLearner(
            self.policy, rate=config.learning_rate, tau=config.tau, start=rewards.typical_value, double=config.double
        )
        total = max(setup.updates + round(setup.env_steps * config.replay.updates_per_step), 1)
        self.scheduler = optim.Scheduler(self.learner.optimizer, lambda step: optim.cosine_decay(step, total))
        self.falling, self.updates = max(round(config.exploration * total), 1), torch.tensor(0)
        self.sampling = rewards.sampling(batch_size=config.batch_size, n_step=config.n_step, replay=config.replay)
        self.parts = optim.Bundle(
            learner=self.learner.parts, scheduler=self.scheduler, updates=self.updates, scale_reward=rewards.stored
        )
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    def update(self, batch: Transitions) -> Update:
        update = self.learner.learn(batch)
        self.scheduler.step()
        # It never rises, so a trained policy does not go back to acting at random under a new budget.
        self.policy.epsilon.clamp_(max=1 - self.updates.add_(1) / self.falling).clamp_(min=self.config.epsilon)
        return update
