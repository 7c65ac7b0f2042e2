"""Trust-region policy optimisation (Schulman et al., 2015)."""

import dataclasses
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, kl_divergence

from tiller import ops, optim
from tiller.agents._on_policy import ActorCritic, RolloutSettings, Samples
from tiller.core import (
    Box,
    Count,
    Discrete,
    NonNegative,
    Positive,
    Presets,
    Rollouts,
    RolloutSampling,
    Setup,
    Update,
    detach,
    mean_over_ranks,
    require_actions,
    settings,
)
from tiller.core.runtime.compiling import uncompiled


@settings
class TRPOConfig(RolloutSettings):
    """Trust-region policy optimisation. Adam trains only the value function."""

    learning_rate: Positive = 1e-3
    """Adam's rate for the value function at first. It falls to zero along a line over the budget."""
    max_kl: Positive = 0.01
    """The most that one update may change the policy, as a mean KL divergence. It falls with the rate."""
    damping: NonNegative = 0.1
    """Added to the Fisher matrix's diagonal."""
    solver_steps: Count = 15
    """Iterations of conjugate gradient."""
    search_steps: Count = 10
    """Step sizes to try, each 0.8 of the last, before the update is rejected."""

    presets: ClassVar[Presets] = {
        "classic-control": {"envs": 16, "length": 128, "epochs": 5, "max_kl": 0.015, "learning_rate": 2e-3},
        "mujoco": {"envs": 16, "length": 256, "gamma": 0.995},
    }

    def build(self, setup: Setup) -> "TRPO":
        return TRPO(self, setup)


class TRPO:
    """One natural-gradient step on each rollout, shortened until it improves the policy within a KL limit."""

    def __init__(self, config: TRPOConfig, setup: Setup) -> None:
        require_actions(setup.specs, "trpo", Box, Discrete)
        self.config = config
        self.model = ActorCritic(config, setup)
        self.policy = self.model.policy
        self.weights = [weight for weight in self.policy.parameters() if weight.requires_grad]
        self.optimizer = optim.adam(self.model.value.parameters(), config.learning_rate)
        self.scheduler = optim.Scheduler(self.optimizer, lambda step: optim.linear_decay(step, config.rollouts(setup)))
        self.sampling = RolloutSampling(envs=config.envs, length=config.length)
        self.parts = optim.Bundle(model=self.model, optimizer=self.optimizer, scheduler=self.scheduler)
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict

    def gain_and_kl(self, samples: Samples, old: Distribution | None) -> tuple[Tensor, Tensor, Distribution]:
        choice = self.policy(samples.observation, samples.action_mask)
        old = detach(choice) if old is None else old
        gains = (choice.log_prob(samples.action) - samples.log_prob).exp() * samples.advantage
        gain, kl = (ops.masked_mean(each, samples.mask, pooled=True) for each in (gains, kl_divergence(old, choice)))
        return gain, kl, old

    @uncompiled  # Compiled code has no second derivatives.
    def improve(self, samples: Samples) -> tuple[Tensor, Tensor]:
        """Take the step, or leave the policy as it was. Gives its KL divergence, and whether it was taken."""
        before, kl, old = self.gain_and_kl(samples, None)
        gradient = mean_over_ranks(optim.flat_gradients(self.weights, before, retain_graph=True))
        product = ops.hessian_vector_product(kl, self.weights, damping=self.config.damping)

        def fisher(vector: Tensor) -> Tensor:
            return mean_over_ranks(product(vector))

        direction = ops.conjugate_gradient(fisher, gradient, iterations=self.config.solver_steps)
        return self.search(samples, old, before, (2 / (direction @ fisher(direction))).sqrt() * direction)

    @torch.no_grad()
    def search(self, samples: Samples, old: Distribution, before: Tensor, unit_step: Tensor) -> tuple[Tensor, Tensor]:
        """`unit_step` would give a divergence of 1, if that were quadratic.

        Every length is tried and the longest good one kept, since stopping at it would be a branch on a tensor.
        """
        decay = self.optimizer.param_groups[0]["lr"] / self.config.learning_rate
        limit, start = self.config.max_kl * decay, optim.flat_parameters(self.weights)
        chosen, divergence, found = start, torch.zeros_like(before), torch.zeros_like(before, dtype=torch.bool)
        for shrinks in reversed(range(self.config.search_steps)):
            tried = start + 0.8**shrinks * limit**0.5 * unit_step.nan_to_num(0, 0, 0)
            optim.set_flat_parameters(self.weights, tried)
            gain, kl, _ = self.gain_and_kl(samples, old)
            improvement, kl = mean_over_ranks(torch.stack([gain - before, kl]))
            is_good = (improvement > 0) & (kl <= limit) & unit_step.isfinite().all()
            chosen, divergence, found = tried.where(is_good, chosen), kl.where(is_good, divergence), found | is_good
        optim.set_flat_parameters(self.weights, chosen)
        return divergence, found

    def fit_values(self, samples: Samples) -> Tensor:
        errors = self.model.value(samples.observation) - samples.target
        loss = ops.masked_mean(errors.square(), samples.mask, pooled=True)
        optim.minimize(loss, self.optimizer)
        return loss.detach()

    def update(self, batch: Rollouts) -> Update:
        samples = self.model.prepare(batch)
        kl, stepped = self.improve(samples)
        loss = torch.stack([self.fit_values(samples.take(rows)) for rows in self.model.minibatches(samples)]).mean()
        self.scheduler.step()
        self.model.learn_scale(dataclasses.replace(batch, mask=batch.mask & stepped))
        return Update(metrics={"value_loss": loss, "rejected": (~stepped).float(), "kl": kl})
