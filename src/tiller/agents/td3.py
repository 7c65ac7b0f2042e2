"""DDPG (Lillicrap et al., 2016), and TD3 (Fujimoto et al., 2018), which adds three guards against overestimation."""

from dataclasses import field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tiller import nn, optim
from tiller.agents._td import Critic, DeterministicActor, Rewards, td_loss
from tiller.core import (
    Box,
    Count,
    NonNegative,
    Periodic,
    Positive,
    PositiveShare,
    Presets,
    Replay,
    Setup,
    Share,
    Transitions,
    Tree,
    Update,
    require_actions,
    settings,
)


@settings
class TD3Config:
    """Twin-delayed deep deterministic policy gradient."""

    hidden: tuple[Count, ...] = (256, 256)
    """The width of each hidden layer, in every network."""
    batch_size: Count = 256
    """Transitions in each update."""
    learning_rate: Positive = 3e-4
    """Adam's rate, for the policy and the critics."""
    gamma: Share = 0.99
    """The discount for each step."""
    n_step: Count = 1
    """Steps of real reward before a target bootstraps."""
    tau: PositiveShare = 0.005
    """How far the target networks move in each policy update."""
    critics: Count = 2
    """A target is the least of this many critics."""
    policy_delay: Count = 2
    """Critic updates for each policy update."""
    target_noise: NonNegative = 0.2
    """The deviation of the noise on a target's action, which is cut off at 0.5. Actions span -1 to 1."""
    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "gaussian"
    """The kind of exploration noise."""
    noise_scale: NonNegative = 0.1
    """The deviation of each draw of exploration noise."""
    reward_scaling: nn.RewardScaling = "unit-free"
    """Fitted to the logs. unit-free takes out the rewards' unit, and their offset too if no episode terminates."""
    replay: Replay = field(default_factory=Replay)

    stored_settings: ClassVar = ("reward_scaling",)
    earlier_defaults: ClassVar = {"reward_scaling": "none"}
    needs: ClassVar = {"logs": ("reward_scaling",), "online": ("noise", "noise_scale")}
    presets: ClassVar[Presets] = {
        "classic-control": {"hidden": (64, 64), "learning_rate": 1e-3, "gamma": 0.98, "tau": 0.02},
        "mujoco": {"replay": {"warmup_steps": 10_000}},
    }

    def build(self, setup: Setup) -> "TD3":
        return TD3(self, setup)


@settings
class DDPGConfig(TD3Config):
    """Deep deterministic policy gradient."""

    critics: Count = 1
    """A target is the least of this many critics."""
    policy_delay: Count = 1
    """Critic updates for each policy update."""
    target_noise: NonNegative = 0.0
    """The deviation of the noise on a target's action, which is cut off at 0.5. Actions span -1 to 1."""
    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "ornstein-uhlenbeck"
    """The kind of exploration noise."""


class TD3:
    """Critics learn the value of a deterministic policy, and the policy climbs the first of them."""

    def __init__(self, config: TD3Config, setup: Setup) -> None:
        require_actions(setup.specs, "A deterministic policy", Box)
        self.config = config
        theta = 1.0 if config.noise == "gaussian" else 0.15
        self.actor = DeterministicActor(
            setup, config.hidden, rate=config.learning_rate, tau=config.tau, sigma=config.noise_scale, theta=theta
        )
        rewards = Rewards(config.reward_scaling, config.gamma, setup)
        self.policy = self.actor.policy
        self.critic = Critic(
            setup,
            config.hidden,
            members=config.critics,
            rate=config.learning_rate,
            tau=config.tau,
            start=rewards.typical_value,
        )
        self.improve_when_due = Periodic(self.improve, config.policy_delay)
        self.sampling = rewards.sampling(batch_size=config.batch_size, n_step=config.n_step, replay=config.replay)
        self.parts = optim.Bundle(
            actor=self.actor.parts, critic=self.critic.parts, delay=self.improve_when_due, scale_reward=rewards.stored
        )
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    @torch.no_grad()
    def target(self, batch: Transitions) -> Tensor:
        reached = self.policy.scale_observation(batch.next_observation)
        action = self.actor.smoothed_target(reached, self.config.target_noise)
        return batch.reward + batch.discount * self.critic.target(reached, action).amin(0)

    def improve(self, observation: Tree) -> dict[str, Tensor]:
        loss = -self.critic.judge(observation, self.policy(observation), slice(1)).mean()
        self.actor.step(loss)
        self.critic.update_target()
        return {"policy_loss": loss.detach()}

    def update(self, batch: Transitions) -> Update:
        observation, target = self.policy.scale_observation(batch.observation), self.target(batch)
        loss, errors = td_loss(self.critic.net(observation, self.policy.scale_action(batch.action)), target, batch)
        optim.minimize(loss, self.critic.optimizer)
        metrics = self.improve_when_due(observation) or {}
        return Update(metrics={"critic_loss": loss.detach(), "q": target.mean(), **metrics}, errors=errors)
