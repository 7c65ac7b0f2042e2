"""AWAC (Nair et al., 2020), a whole algorithm outside Tiller. From this folder:

tiller train own_agent:AWACConfig --data LOG --env ID --updates 20000
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tiller import nn, ops, optim
from tiller.core import Count, Positive, PositiveShare, Setup, Share, Transitions, TransitionSampling, Update, settings


@settings
class AWACConfig:
    """Advantage-weighted actor-critic."""

    hidden: tuple[Count, ...] = (256, 256)
    """The width of each hidden layer, in every network."""
    batch_size: Count = 256
    """Transitions in each update."""
    learning_rate: Positive = 3e-4
    """Adam's rate."""
    gamma: Share = 0.99
    """The discount for each step."""
    tau: PositiveShare = 0.005
    """How far the target critics move towards the critics in each update."""
    temperature: Positive = 1.0
    """Lower favours the actions with an advantage more."""
    max_weight: Positive = 20.0
    """The cap on an action's weight in cloning."""

    def build(self, setup: Setup) -> "AWAC":
        return AWAC(self, setup)


class AWAC:
    """The critics value the policy, and the policy clones the logged actions that beat its own."""

    def __init__(self, config: AWACConfig, setup: Setup) -> None:
        self.config = config
        self.policy = nn.MLPPolicy(setup, config.hidden)
        self.critic = nn.QFunction(setup, config.hidden)
        self.target_critic = optim.make_target(self.critic)
        self.sampling = TransitionSampling(batch_size=config.batch_size, gamma=config.gamma)
        self.optimizer = optim.adam([*self.policy.parameters(), *self.critic.parameters()], config.learning_rate)
        self.parts = optim.Bundle(
            policy=self.policy, critic=self.critic, target_critic=self.target_critic, optimizer=self.optimizer
        )

    def update(self, batch: Transitions) -> Update:
        observation, action = self.policy.scale_observation(batch.observation), self.policy.scale_action(batch.action)
        following = self.policy.scale_observation(batch.next_observation)
        choice, q = self.policy(observation, batch.action_mask), self.critic(observation, action)
        with torch.no_grad():
            next_action = self.bounded(self.policy(following, batch.next_action_mask).sample())
            # The discount is 0 after a termination, and gamma at a time limit.
            target = batch.reward + batch.discount * self.target_critic(following, next_action).amin(0)
            advantage = q.amin(0) - self.critic(observation, self.bounded(choice.sample())).amin(0)
            weights = ops.advantage_weights(
                advantage, inverse_temperature=1 / self.config.temperature, max_weight=self.config.max_weight
            )
        critic_loss = (q - target).square().mean(-1).sum()
        policy_loss = -(weights * choice.log_prob(action)).mean()

        optim.minimize(critic_loss + policy_loss, self.optimizer)
        optim.soft_update(self.target_critic, self.critic, self.config.tau)
        return Update(metrics={"critic_loss": critic_loss.detach(), "policy_loss": policy_loss.detach()})

    def bounded(self, action: Tensor) -> Tensor:
        """A normal's sample can leave [-1, 1], where the critics have seen no data."""
        return action if self.critic.discrete else action.clamp(-1, 1)

    def state_dict(self) -> Mapping[str, Tensor]:
        return self.parts.state_dict()

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.parts.load_state_dict(state)
