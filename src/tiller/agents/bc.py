"""Behaviour cloning: do what the logs did, or what their best episodes did."""

from typing import ClassVar

from tiller import nn, optim
from tiller.core import Count, NonNegative, Positive, PositiveShare, Setup, Update, Windows, WindowSampling, settings


@settings
class BCConfig:
    """Behaviour cloning."""

    hidden: tuple[Count, ...] = (256, 256)
    """The width of each hidden layer."""
    batch_size: Count = 256
    """Steps in each update."""
    learning_rate: Positive = 1e-3
    """Adam's rate at first. It falls to zero along a cosine over the budget."""
    weight_decay: NonNegative = 0.1
    """AdamW's decoupled decay. Where logs mix several policies, it keeps the clone from following each one's quirks."""
    best_fraction: PositiveShare = 1.0
    """Clone only this share of the episodes, those with the highest returns."""

    default_updates: ClassVar = (5_000, 20_000)

    def build(self, setup: Setup) -> "BC":
        return BC(self, setup)


class BC:
    """Maximises the likelihood of the logged actions."""

    def __init__(self, config: BCConfig, setup: Setup) -> None:
        self.policy = nn.MLPPolicy(setup, config.hidden)
        # Windows of one step, unlike transitions, include the steps whose outcome was not logged.
        self.sampling = WindowSampling(batch_size=config.batch_size, length=1, best_fraction=config.best_fraction)
        self.optimizer = optim.adam(self.policy.parameters(), config.learning_rate, weight_decay=config.weight_decay)
        self.scheduler = optim.Scheduler(self.optimizer, lambda step: optim.cosine_decay(step, max(setup.updates, 1)))
        self.parts = optim.Bundle(policy=self.policy, optimizer=self.optimizer, scheduler=self.scheduler)
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    def update(self, batch: Windows) -> Update:
        choice = self.policy(self.policy.scale_observation(batch.observation), batch.action_mask)
        loss = -choice.log_prob(self.policy.scale_action(batch.action)).mean()
        optim.minimize(loss, self.optimizer)
        self.scheduler.step()
        return Update(metrics={"loss": loss.detach()})
