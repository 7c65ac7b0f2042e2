"""MADDPG (Lowe et al., 2017), with MATD3's guards against overestimation (Ackermann et al., 2019) as options."""

from dataclasses import field
from typing import ClassVar, Literal

import torch
from torch import Tensor

from tiller import nn, ops, optim
from tiller.core import (
    Count,
    NonNegative,
    Periodic,
    Positive,
    PositiveShare,
    Presets,
    Replay,
    Setup,
    Share,
    Status,
    Transitions,
    TransitionSampling,
    Update,
    settings,
)
from tiller.nn.multi_agent.critic import TeamCritic
from tiller.nn.multi_agent.policy import TeamView


@settings
class MADDPGConfig:
    """Multi-agent deep deterministic policy gradient, for a PettingZoo parallel environment."""

    hidden: tuple[Count, ...] = (64, 64)
    """The width of each hidden layer, in every network."""
    batch_size: Count = 256
    """Steps of the whole team in each update."""
    learning_rate: Positive = 3e-3
    """Adam's rate at first, for the actors and the critics. It falls to zero along a cosine over the budget."""
    gamma: Share = 0.95
    """The discount for each step."""
    n_step: Count = 3
    """Steps of real reward before a target bootstraps."""
    tau: PositiveShare = 0.02
    """How far the target networks move in each policy update."""
    share_parameters: bool = False
    """Give members that have the same spaces, and the same name but for its number, one actor and one critic."""
    central: bool = True
    """Let each critic see the whole team. If False, it sees only its own member's observation and action."""
    critics: Count = 1
    """A target is the least of this many critics."""
    policy_delay: Count = 1
    """Critic updates for each policy update."""
    target_noise: NonNegative = 0.0
    """The deviation of the noise on a target's continuous action, which is cut off at 0.5. Actions span -1 to 1."""
    output_penalty: NonNegative = 1e-3
    """The weight on the square of the actors' outputs, which keeps a softmax or a tanh from going flat."""
    gumbel_temperature: Positive = 1.0
    """The temperature of the Gumbel-softmax through which a discrete action passes its gradient."""
    epsilon: Share = 0.05
    """When exploring, the chance of an evenly drawn discrete action. Otherwise it is drawn from the softmax."""
    noise: Literal["gaussian", "ornstein-uhlenbeck"] = "ornstein-uhlenbeck"
    """The kind of exploration noise on continuous actions."""
    noise_scale: NonNegative = 0.2
    """The deviation of each draw of that noise."""
    replay: Replay = field(
        default_factory=lambda: Replay(capacity=250_000, envs=32, warmup_steps=5000, updates_per_step=1 / 32)
    )

    needs: ClassVar = {
        "continuous": ("target_noise", "noise", "noise_scale"),
        "discrete": ("gumbel_temperature", "epsilon"),
    }
    presets: ClassVar[Presets] = {"matd3": {"critics": 2, "policy_delay": 2, "target_noise": 0.2}}

    def build(self, setup: Setup) -> "MADDPG":
        return MADDPG(self, setup)


class MADDPG:
    """Each member's critic learns that member's return from all that the team saw and did, and its actor climbs it."""

    def __init__(self, config: MADDPGConfig, setup: Setup) -> None:
        self.config = config
        self.policy = nn.TeamPolicy(
            setup,
            config.hidden,
            share_parameters=config.share_parameters,
            epsilon=config.epsilon,
            sigma=config.noise_scale,
            theta=1.0 if config.noise == "gaussian" else 0.15,
        )
        self.critic = TeamCritic(self.policy, config.hidden, critics=config.critics, central=config.central)
        self.target_policy, self.target_critic = optim.make_target(self.policy), optim.make_target(self.critic)
        self.update_targets = optim.TargetUpdater(
            [self.target_policy, self.target_critic], [self.policy, self.critic], tau=config.tau
        )
        self.policy_optimizer = optim.adam(self.policy.parameters(), config.learning_rate)
        self.critic_optimizer = optim.adam(self.critic.parameters(), config.learning_rate)
        total = max(round(setup.env_steps * config.replay.updates_per_step), 1)
        self.schedulers = [
            optim.Scheduler(optimizer, lambda step: optim.cosine_decay(step, total))
            for optimizer in (self.policy_optimizer, self.critic_optimizer)
        ]
        self.improve_when_due = Periodic(self.improve, config.policy_delay)
        self.sampling = TransitionSampling(
            batch_size=config.batch_size, gamma=config.gamma, n_step=config.n_step, replay=config.replay
        )
        self.parts = optim.Bundle(
            policy=self.policy,
            critic=self.critic,
            target_policy=self.target_policy,
            target_critic=self.target_critic,
            policy_optimizer=self.policy_optimizer,
            critic_optimizer=self.critic_optimizer,
            schedulers=self.schedulers,
            delay=self.improve_when_due,
        )
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    @torch.no_grad()
    def target(self, batch: Transitions) -> Tensor:
        """(B, M): each member's reward, plus its value of the whole team's next actions."""
        reached = self.policy.view(batch.next_observation)
        actions = self.policy.best_actions(reached, self.target_policy(reached), self.config.target_noise)
        return batch.reward + batch.discount * self.target_critic(reached, actions).amin(0)

    def improve(self, view: TeamView, taken: list[Tensor], shares: Tensor) -> dict[str, Tensor]:
        """Each actor climbs its own critic, with the others' actions held as they were taken."""
        outputs = self.policy(view)
        chosen = self.policy.relaxed_actions(view, outputs, self.config.gumbel_temperature)
        values = self.critic.judge(view, taken, chosen)
        loss = -(shares * values).sum()
        sizes = torch.cat([output.square().mean(-1) for output in outputs])[self.critic.order].T
        optim.minimize(loss + self.config.output_penalty * (shares * sizes).sum(), self.policy_optimizer)
        self.update_targets()
        return {"policy_loss": loss.detach()}

    def update(self, batch: Transitions) -> Update:
        # Each member's loss is a mean over the steps in which it acted.
        acted = batch.observation["status"] == Status.ACTING
        shares = acted / acted.sum(0).clamp(min=1)
        view, taken = self.policy.view(batch.observation), self.policy.scale_actions(batch.action)
        target = self.target(batch)
        errors = self.critic(view, taken) - target
        weights = shares if batch.weight is None else shares * batch.weight[:, None]
        loss = (weights * errors.square()).sum()
        optim.minimize(loss, self.critic_optimizer)
        metrics = self.improve_when_due(view, taken, shares) or {}
        for scheduler in self.schedulers:
            scheduler.step()
        return Update(
            metrics={"critic_loss": loss.detach(), "q": ops.masked_mean(target, acted), **metrics},
            errors=(errors.detach().abs().mean(0) * acted).sum(1) / acted.sum(1).clamp(min=1),
        )
