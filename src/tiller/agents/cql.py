"""Conservative Q-learning (Kumar et al., 2020), and its calibrated form Cal-QL (Nakamoto et al., 2023)."""

import math
from dataclasses import field
from typing import ClassVar

import torch
from torch import Tensor

from tiller import nn, optim
from tiller.agents._td import PLANT, Critic, QLearner, Rewards, SoftActor, soft_value, td_loss
from tiller.core import (
    Box,
    Count,
    Discrete,
    NonNegative,
    Positive,
    PositiveShare,
    Presets,
    Replay,
    Setup,
    Share,
    Transitions,
    TransitionSampling,
    Tree,
    Update,
    require_actions,
    settings,
)


@settings
class CQLConfig:
    """Conservative Q-learning."""

    hidden: tuple[Count, ...] = (256, 256)
    """The width of each hidden layer, in every network."""
    batch_size: Count = 256
    """Transitions in each update."""
    learning_rate: Positive | None = None
    """Adam's rate for the critics. By default 1e-3 for continuous actions, and 3e-4 for discrete ones."""
    gamma: Share = 0.99
    """The discount for each step."""
    n_step: Count | None = None
    """Steps of real reward before a target bootstraps. By default 1 for continuous actions, and 3 for discrete ones."""
    tau: PositiveShare | None = None
    """How far the target critics move in each update. By default 0.02 for continuous actions, 0.001 for discrete."""
    penalty: NonNegative | None = None
    """The weight of the conservative penalty. By default 5 for continuous actions, and 1 for discrete ones."""
    calibrated: bool = False
    """Cal-QL: never push a value below the return that followed in the data, which eases fine-tuning."""
    policy_rate: Positive = 1e-3
    """Continuous actions: Adam's rate for the policy and its temperature."""
    samples: Count = 3
    """Continuous actions: how many are drawn from each of three sources to estimate the penalty."""
    reward_scaling: nn.RewardScaling = "unit-free"
    """Fitted to the logs. unit-free takes out the rewards' unit, and their offset too if no episode terminates."""
    huber: Positive | None = None
    """Continuous actions: a critic's errors beyond this count linearly, so that rare jumps do not drown the rest."""
    epsilon: Share = 0.05
    """Discrete actions: the chance of a random one online."""
    replay: Replay = field(default_factory=Replay)

    default_updates: ClassVar = (10_000, 50_000)
    stored_settings: ClassVar = ("reward_scaling",)
    earlier_defaults: ClassVar = {"reward_scaling": "none"}
    needs: ClassVar = {
        "continuous": ("policy_rate", "samples", "huber"),
        "discrete": ("epsilon",),
        "online": ("epsilon",),
        "logs": ("reward_scaling",),
    }
    presets: ClassVar[Presets] = {
        "classic-control": {
            "hidden": (64, 64),
            "batch_size": 128,
            "learning_rate": 1e-3,
            "tau": 0.02,
            "penalty": 0.5,
        },
        "plant": PLANT | {"policy_rate": 1e-4, "penalty": 0.5},
        "paper": {"learning_rate": 3e-4, "policy_rate": 1e-4, "tau": 0.005, "samples": 10, "reward_scaling": "none"},
    }

    def build(self, setup: Setup) -> "ContinuousCQL | DiscreteCQL":
        require_actions(setup.specs, "cql", Box, Discrete)
        return DiscreteCQL(self, setup) if isinstance(setup.specs.action, Discrete) else ContinuousCQL(self, setup)


def _sampling(config: CQLConfig, usual_steps: int, rewards: Rewards) -> TransitionSampling:
    return rewards.sampling(
        batch_size=config.batch_size,
        n_step=config.n_step or usual_steps,
        with_return_to_go=config.calibrated,
        pessimistic_tail=True,
        replay=config.replay,
    )


class DiscreteCQL:
    """Double Q-learning that also lowers logsumexp Q(s, .) - Q(s, a)."""

    def __init__(self, config: CQLConfig, setup: Setup) -> None:
        self.weight = 1.0 if config.penalty is None else config.penalty
        self.policy = nn.GreedyPolicy(setup, config.hidden, epsilon=config.epsilon)
        rewards = Rewards(config.reward_scaling, config.gamma, setup)
        self.target_pace = config.tau or 0.001
        self.learner = QLearner(
            self.policy, rate=config.learning_rate or 3e-4, tau=self.target_pace, start=rewards.typical_value
        )
        # Actions differ little in value, so at a steady rate the greedy one keeps changing with the noise.
        total, floor = max(setup.updates, 1), 1.0 if setup.env_steps else 0.0
        self.scheduler = optim.Scheduler(self.learner.optimizer, lambda step: optim.cosine_decay(step, total, floor))
        self.sampling = _sampling(config, 3, rewards)
        self.parts = optim.Bundle(learner=self.learner.parts, scheduler=self.scheduler, scale_reward=rewards.stored)
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    def penalty(self, batch: Transitions, values: Tensor, action: Tensor) -> Tensor:
        logged = nn.at_action(values, action)
        if batch.return_to_go is not None:
            # The logged action is left out, or nothing would balance the pull that raises it.
            others = torch.ones_like(values, dtype=torch.bool).scatter(-1, action[:, None], False)
            values = torch.where(others, values.maximum(batch.return_to_go[:, None]), values)
        if batch.action_mask is not None:
            values = values.masked_fill(~batch.action_mask, torch.finfo(values.dtype).min)
        return self.weight * (values.logsumexp(-1) - logged).mean()

    def update(self, batch: Transitions) -> Update:
        update = self.learner.learn(batch, lambda values, action: self.penalty(batch, values, action))
        self.scheduler.step()
        return update


class ContinuousCQL:
    """Soft actor-critic with the same penalty, whose integral over actions is estimated by importance sampling."""

    def __init__(self, config: CQLConfig, setup: Setup) -> None:
        self.samples, self.weight = config.samples, 5.0 if config.penalty is None else config.penalty
        self.actor = SoftActor(setup, config.hidden, rate=config.policy_rate, temperature=1.0, target_entropy=None)
        self.policy = self.actor.policy
        self.huber, rewards = config.huber, Rewards(config.reward_scaling, config.gamma, setup)
        self.target_pace = config.tau or 0.02
        self.critic = Critic(
            setup,
            config.hidden,
            members=2,
            rate=config.learning_rate or 1e-3,
            tau=self.target_pace,
            start=rewards.typical_value,
        )
        self.sampling = _sampling(config, 1, rewards)
        self.parts = optim.Bundle(actor=self.actor.parts, critic=self.critic.parts, scale_reward=rewards.stored)
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    @torch.no_grad()
    def proposals(self, *choices: nn.TanhNormal) -> tuple[Tensor, Tensor]:
        """Actions (S, B, A), first from the even distribution and then from each of `choices`, with log-densities."""
        even = choices[0].loc.new_empty(self.samples, *choices[0].loc.shape).uniform_(-1, 1)
        actions, densities = [even], [torch.full_like(even[..., 0], -even.shape[-1] * math.log(2))]
        for choice in choices:
            drawn = choice.rsample_pre_tanh((self.samples,))
            actions.append(choice.squash(drawn))
            densities.append(choice.log_prob_pre_tanh(drawn))
        return torch.cat(actions), torch.cat(densities)

    def critic_losses(self, batch: Transitions, observation: Tree) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():
            reached = self.policy.scale_observation(batch.next_observation)
            next_choice = self.policy(reached)
            next_value, _ = soft_value(next_choice, lambda action: self.critic.target(reached, action).amin(0))
            actions, log_densities = self.proposals(self.policy(observation), next_choice)
        values = self.critic.net(observation, torch.cat([self.policy.scale_action(batch.action)[None], actions]))
        logged, even, own = values[:, 0], values[:, 1 : 1 + self.samples], values[:, 1 + self.samples :]
        if batch.return_to_go is not None:
            own = own.maximum(batch.return_to_go)
        spread = (torch.cat([even, own], 1) - log_densities).logsumexp(1) - math.log(len(actions))
        loss, errors = td_loss(logged, batch.reward + batch.discount * next_value, batch, self.huber)
        return loss, self.weight * (spread - logged).mean(-1).sum(), errors

    def update(self, batch: Transitions) -> Update:
        observation = self.policy.scale_observation(batch.observation)
        loss, penalty, errors = self.critic_losses(batch, observation)
        optim.minimize(loss + penalty, self.critic.optimizer)
        self.critic.update_target()
        metrics = self.actor.improve(observation, None, lambda action: self.critic.judge(observation, action).amin(0))
        return Update(metrics={"critic_loss": loss.detach(), "penalty": penalty.detach(), **metrics}, errors=errors)
