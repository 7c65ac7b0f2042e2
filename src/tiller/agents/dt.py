"""The Decision Transformer (Chen et al., 2021): cloning, conditioned on the return still to come."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor

from tiller import nn, ops, optim
from tiller.core import Count, NonNegative, Positive, Setup, Share, Update, Windows, WindowSampling, settings


@settings
class DTConfig:
    """Decision Transformer."""

    width: Count = 128
    """The size of each token."""
    layers: Count = 3
    """Transformer blocks."""
    heads: Count = 1
    """Attention heads."""
    dropout: Share = 0.1
    """On the tokens, the attention weights and each block's two outputs."""
    context: Count = 20
    """Steps in a training window."""
    acting_context: Count | None = None
    """Steps seen when acting, at most the context. By default the same."""
    timesteps: Count = 1000
    """Timesteps with an embedding of their own. Later ones share the last."""
    batch_size: Count = 64
    """Windows in each update."""
    learning_rate: Positive = 1e-3
    """AdamW's peak rate."""
    weight_decay: NonNegative = 1e-4
    """AdamW's decoupled decay."""
    warmup: Share = 0.05
    """The share of the budget over which the rate rises."""
    final_rate: Share = 0.0
    """The share of the peak rate that a cosine decay reaches at the end of the budget. 1 means no decay."""
    max_grad_norm: Positive | None = 0.25
    """Clip the gradient to this length."""
    loss: Literal["l2", "l1"] = "l2"
    """The error of continuous actions. Discrete ones use cross-entropy."""
    return_scale: Positive | None = None
    """Multiplies rewards. By default 1 over the largest size of a logged return."""
    target_return: float | None = None
    """The return to ask for when acting. By default the best one logged."""
    target_mode: Literal["falling", "constant"] = "falling"
    """Whether the return asked for falls by each reward received."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {
            "acting_context": 5,
            "learning_rate": 1e-4,
            "weight_decay": 5e-4,
            "warmup": 10_000 / 55_000,
            "final_rate": 1.0,
            "return_scale": 0.001,
        },
    }

    def __post_init__(self) -> None:
        if (self.acting_context or 0) > self.context:
            raise ValueError(f"acting_context ({self.acting_context}) must not exceed context ({self.context})")

    def build(self, setup: Setup) -> "DT":
        return DT(self, setup)


class DT:
    """Predicts each logged action of a window from the steps before it and its return-to-go."""

    def __init__(self, config: DTConfig, setup: Setup) -> None:
        self.config = config
        returns = setup.statistics and setup.statistics.returns
        worst, best = (float(returns.min), float(returns.max)) if returns else (0.0, 0.0)
        self.policy = nn.DecisionTransformer(
            setup,
            width=config.width,
            layers=config.layers,
            heads=config.heads,
            dropout=config.dropout,
            context=config.context,
            acting_context=config.acting_context or config.context,
            timesteps=config.timesteps,
            return_scale=config.return_scale or 1 / (max(best, -worst) or 1),
            target_return=best if config.target_return is None else config.target_return,
            target_falls=config.target_mode == "falling",
        )
        self.sampling = WindowSampling(
            batch_size=config.batch_size, length=config.context, reward_scaler=self.policy.scale_reward
        )
        self.optimizer = optim.adam(self.policy.parameters(), config.learning_rate, weight_decay=config.weight_decay)
        rising = round(config.warmup * setup.updates)
        self.scheduler = optim.Scheduler(
            self.optimizer,
            lambda step: optim.warmup(step, rising) * optim.cosine_decay(step, setup.updates, config.final_rate),
        )
        self.parts = optim.Bundle(policy=self.policy, optimizer=self.optimizer, scheduler=self.scheduler)

    def loss(self, batch: Windows) -> Tensor:
        choice = self.policy(batch.observation, batch.action, batch.return_to_go, batch.timestep, batch.action_mask)
        action = self.policy.scale_action(batch.action)
        if self.policy.discrete:
            return ops.masked_mean(-choice.log_prob(action), batch.mask)
        error = choice.mode - action
        return ops.masked_mean((error.square() if self.config.loss == "l2" else error.abs()).mean(-1), batch.mask)

    def update(self, batch: Windows) -> Update:
        loss = self.loss(batch)
        optim.minimize(loss, self.optimizer, max_grad_norm=self.config.max_grad_norm)
        self.scheduler.step()
        return Update(metrics={"loss": loss.detach()})

    def state_dict(self) -> Mapping[str, Tensor]:
        return self.parts.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.parts.load_state_dict(state)
