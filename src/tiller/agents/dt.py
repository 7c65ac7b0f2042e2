"""The Decision Transformer (Chen et al., 2021): cloning, conditioned on the return still to come."""

from typing import ClassVar, Literal

from torch import Tensor

from tiller import ops, optim
from tiller.agents._sequences import SequenceSettings, build_policy
from tiller.core import Presets, Setup, Update, Windows, WindowSampling, settings


@settings
class DTConfig(SequenceSettings):
    """Decision Transformer."""

    loss: Literal["l2", "l1"] = "l2"
    """The error of continuous actions. Discrete ones use cross-entropy."""

    needs: ClassVar = {"continuous": ("loss",)}
    presets: ClassVar[Presets] = {"plant": SequenceSettings.plant, "paper": SequenceSettings.paper}

    def build(self, setup: Setup) -> "DT":
        return DT(self, setup)


class DT:
    """Predicts each logged action of a window from the steps before it and its return-to-go."""

    def __init__(self, config: DTConfig, setup: Setup) -> None:
        self.config = config
        self.policy = build_policy(config, setup, "dt")
        self.sampling = WindowSampling(
            batch_size=config.batch_size, length=config.context, reward_scaler=self.policy.scale_reward
        )
        self.optimizer = optim.adam(self.policy.parameters(), config.learning_rate, weight_decay=config.weight_decay)
        self.scheduler = optim.Scheduler(self.optimizer, config.schedule(setup.updates))
        self.parts = optim.Bundle(policy=self.policy, optimizer=self.optimizer, scheduler=self.scheduler)
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    def loss(self, batch: Windows) -> Tensor:
        choice = self.policy(batch.observation, batch.action, batch.return_to_go, batch.timestep, batch.action_mask)
        action = self.policy.scale_action(batch.action)
        if self.policy.discrete:
            return ops.masked_mean(-choice.log_prob(action), batch.mask, pooled=True)
        error = choice.mode - action
        losses = (error.square() if self.config.loss == "l2" else error.abs()).mean(-1)
        return ops.masked_mean(losses, batch.mask, pooled=True)

    def update(self, batch: Windows) -> Update:
        loss = self.loss(batch)
        optim.minimize(loss, self.optimizer, max_grad_norm=self.config.max_grad_norm)
        self.scheduler.step()
        return Update(metrics={"loss": loss.detach()})
