"""The Online Decision Transformer (Zheng et al., 2022), which goes on learning from its own episodes."""

from dataclasses import field
from typing import ClassVar, Literal

from torch import Tensor
from torch.distributions import Distribution

from tiller import nn, ops, optim
from tiller.agents._sequences import SequenceSettings, build_policy
from tiller.core import (
    Positive,
    PositiveShare,
    Presets,
    Replay,
    Setup,
    Update,
    Windows,
    WindowSampling,
    settings,
)


@settings
class ODTConfig(SequenceSettings):
    """Online Decision Transformer."""

    optimizer: Literal["adam", "lamb"] = "adam"
    """For the transformer. The temperature always uses Adam."""
    collecting_return: float | None = None
    """The return to ask for when collecting. By default twice the target return, or half of a negative one."""
    temperature: Positive = 0.1
    """The weight of the entropy at first."""
    temperature_rate: Positive = 1e-3
    """Adam's rate for the temperature."""
    target_entropy: float | None = None
    """In nats. By default minus the size of a continuous action, and a fifth of the discrete choices."""
    best_fraction: PositiveShare = 1.0
    """Learn only from this share of the episodes, those with the highest returns, in the logs and in the replay."""
    replay: Replay = field(
        default_factory=lambda: Replay(
            capacity=50_000, warmup_steps=0, update_every=1000, updates_per_step=0.3, logged_share=0
        )
    )

    stored_settings: ClassVar = (*SequenceSettings.stored_settings, "temperature")
    needs: ClassVar = {"online": ("collecting_return",)}
    presets: ClassVar[Presets] = {
        "classic-control": {
            "width": 64,
            "layers": 2,
            "context": 3,
            "batch_size": 128,
            "dropout": 0.0,
            "best_fraction": 0.5,
            "timesteps": 1,
            "target_mode": "constant",
            "replay": {
                "capacity": 50_000,
                "envs": 10,
                "warmup_steps": 0,
                "update_every": 2000,
                "updates_per_step": 0.1,
                "logged_share": 0,
            },
        },
        "plant": SequenceSettings.plant,
        "paper": {
            **SequenceSettings.paper,
            "width": 512,
            "layers": 4,
            "heads": 4,
            "batch_size": 256,
            "optimizer": "lamb",
            "temperature_rate": 1e-4,
            "warmup": 0.1,
        },
    }

    def build(self, setup: Setup) -> "ODT":
        return ODT(self, setup)


class ODT:
    """Maximises the likelihood of the actions in a window, while a temperature holds the entropy above a floor.

    Online, its windows carry the returns that episodes really earned, not those that were asked for.
    """

    def __init__(self, config: ODTConfig, setup: Setup) -> None:
        self.config = config
        self.policy = build_policy(config, setup, "odt", stochastic=True, collecting_return=config.collecting_return)
        target = ops.target_entropy(setup.specs.action) if config.target_entropy is None else config.target_entropy
        self.temperature = nn.Temperature(target, config.temperature)
        self.temperature_optimizer = optim.adam(self.temperature.parameters(), config.temperature_rate)
        make_optimizer = optim.adam if config.optimizer == "adam" else optim.Lamb
        self.optimizer = make_optimizer(
            self.policy.parameters(), config.learning_rate, weight_decay=config.weight_decay
        )
        total = setup.updates + round(setup.env_steps * config.replay.updates_per_step)
        self.scheduler = optim.Scheduler(self.optimizer, config.schedule(total))
        self.sampling = WindowSampling(
            batch_size=config.batch_size,
            length=config.context,
            best_fraction=config.best_fraction,
            reward_scaler=self.policy.scale_reward,
            replay=config.replay,
            seed_replay=True,
        )
        self.parts = optim.Bundle(
            policy=self.policy,
            optimizer=self.optimizer,
            scheduler=self.scheduler,
            temperature=self.temperature,
            temperature_optimizer=self.temperature_optimizer,
        )
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    def update(self, batch: Windows) -> Update:
        choice = self.policy(batch.observation, batch.action, batch.return_to_go, batch.timestep, batch.action_mask)
        surprise, entropies = _surprise_and_entropy(choice, self.policy.scale_action(batch.action))
        loss, entropy = (ops.masked_mean(each, batch.mask, pooled=True) for each in (surprise, entropies))
        temperature = self.temperature()
        optim.minimize(loss - temperature * entropy, self.optimizer, max_grad_norm=self.config.max_grad_norm)
        optim.minimize(self.temperature.loss(entropies, batch.action_mask, batch.mask), self.temperature_optimizer)
        self.scheduler.step()
        return Update(metrics={"loss": loss.detach(), "entropy": entropy.detach(), "temperature": temperature})


def _surprise_and_entropy(choice: Distribution, action: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(choice, nn.TanhNormal):
        return -choice.log_prob(action), choice.entropy()
    # An action on a bound lies at infinity before the tanh, and would outweigh all the others.
    return -choice.log_prob(action.clamp(-0.999, 0.999)), -choice.log_prob_pre_tanh(choice.rsample_pre_tanh())
