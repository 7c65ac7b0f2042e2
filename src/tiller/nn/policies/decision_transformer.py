"""The Decision Transformer's network (Chen et al., 2021), and how it acts."""

import math

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from tiller.core.batches import Decision, Step
from tiller.core.protocols import Setup
from tiller.core.specs import Discrete, flat_size
from tiller.core.trees import Tree
from tiller.nn.distributions import TanhDelta
from tiller.nn.layers.encoders import Encoder
from tiller.nn.layers.linear import Linear
from tiller.nn.layers.transformer import CausalTransformer
from tiller.nn.policies.mlp import legal_categorical, log_probs_of, require_legal_action, tanh_normal
from tiller.nn.scalers import ActionScaler, ObservationScaler, RewardScaler


class DecisionTransformer(nn.Module):
    """A `Policy` that reads (return-to-go, observation, action) tokens, and predicts each action from those before it.

    A token carries its timestep in the episode and its place in the window. Timesteps past the longest logged episode,
    or past `timesteps`, count as the last one that was trained, so an episode may run for any length.

    By default the target is the best logged return, and rewards are divided by the largest size of one. A `stochastic`
    policy is tanh-normal, and explores by asking for `collecting_return`: twice the target, or half a negative one.

    With `shift_rewards`, and logs in which no episode terminates, the highest logged reward is taken from every reward.
    A return that is asked for is then that of an episode as long as the longest logged one.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        width: int,
        layers: int,
        heads: int,
        dropout: float,
        context: int,
        acting_context: int,
        timesteps: int,
        return_scale: float | None = None,
        target_return: float | None = None,
        target_falls: bool = True,
        stochastic: bool = False,
        collecting_return: float | None = None,
        shift_rewards: bool = False,
    ) -> None:
        super().__init__()
        self.specs, statistics = setup.specs, setup.statistics
        self.acting_context, self.target_falls = acting_context, target_falls
        self.discrete, self.action_size = isinstance(self.specs.action, Discrete), flat_size(self.specs.action)
        self.scale_observation = ObservationScaler(
            self.specs.observation, statistics.observations if statistics else None
        )
        self.scale_action = ActionScaler(self.specs.action)
        returns, shift, steps = statistics.returns if statistics else None, 0.0, 1
        # Online, an episode may terminate though no logged one did.
        if (
            shift_rewards
            and statistics
            and statistics.shifted_returns
            and not (statistics.terminates or setup.env_steps)
        ):
            returns, shift = statistics.shifted_returns, -float(statistics.rewards.max)
            steps = statistics.longest_episode
        worst, best = (float(returns.min), float(returns.max)) if returns else (0.0, 0.0)
        self.scale_reward = RewardScaler(return_scale or 1 / (max(best, -worst) or 1), shift)
        self.best_return = nn.Buffer(torch.tensor(best))
        self.return_shift = nn.Buffer(torch.tensor(shift * steps), persistent=shift_rewards)
        self.target_return, self.collecting_return, self.stochastic = target_return, collecting_return, stochastic
        self.last_timestep = nn.Buffer(
            torch.tensor(min(timesteps, statistics.longest_episode if statistics else math.inf) - 1)
        )

        self.encoder = Encoder(setup)
        self.embed_return = Linear(1, width)
        self.embed_observation = Linear(self.encoder.features, width)
        self.embed_action = Linear(self.action_size, width)
        self.embed_timestep, self.embed_place = nn.Embedding(timesteps, width), nn.Embedding(context, width)
        for table in (self.embed_timestep, self.embed_place):
            nn.init.normal_(table.weight, std=0.02)
        self.transformer = CausalTransformer(width, layers, heads, dropout)
        self.head = Linear(width, self.action_size * (2 if stochastic and not self.discrete else 1))

    def forward(
        self, observation: Tree, action: Tensor, return_to_go: Tensor, timestep: Tensor, mask: Tensor | None = None
    ) -> Distribution:
        """The scaled action at each step of windows (B, L), from raw observations and actions and scaled returns."""
        features = self.encoder(self.scale_observation(observation))
        return self._choice(
            self._outputs(features, self._vector(self.scale_action(action)), return_to_go, timestep), mask
        )

    def initial_state(self, batch: int) -> Tree:
        zeros, length = self.best_return.new_zeros, self.acting_context
        return {
            "features": zeros(batch, length, self.encoder.features),
            "actions": zeros(batch, length, self.action_size),
            "returns_to_go": zeros(batch, length),
            "return_to_go": self._target().repeat(batch),
            "timestep": zeros(batch, dtype=torch.long),
        }

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        require_legal_action(step)
        timestep, return_to_go = state["timestep"], state["return_to_go"]
        if self.target_falls:
            return_to_go = return_to_go - self.scale_reward(step.reward.float()) * (timestep > 0)
        # As in training, the window fills from the left, and slides once it is full.
        slots, rows = (
            torch.arange(self.acting_context, device=timestep.device),
            torch.arange(timestep.shape[0], device=timestep.device),
        )
        now = timestep.clamp(max=self.acting_context - 1)
        kept = (slots + (timestep > now)[:, None]) % self.acting_context
        features, actions, returns = (
            state[key][rows[:, None], kept] for key in ("features", "actions", "returns_to_go")
        )
        features[rows, now] = self.encoder(self.scale_observation(step.observation))
        returns[rows, now] = return_to_go + (self._exploration_bonus() if explore and self.stochastic else 0)
        outputs = self._outputs(features, actions, returns, (timestep - now)[:, None] + slots)
        choice = self._choice(outputs[rows, now], step.action_mask)
        action = choice.sample() if explore else choice.mode
        actions[rows, now] = self._vector(action)
        state = {
            "features": features,
            "actions": actions,
            "returns_to_go": returns,
            "return_to_go": return_to_go,
            "timestep": timestep + 1,
        }
        return Decision(action=self.scale_action.inverse(action), state=state, log_probs=log_probs_of(choice))

    def _target(self) -> Tensor:
        asked = self.best_return if self.target_return is None else self.return_shift + self.target_return
        return asked * self.scale_reward.scale

    def _exploration_bonus(self) -> Tensor:
        """How much more is asked for when collecting than when evaluating."""
        target = self._target()
        if self.collecting_return is None:
            return target.maximum(-target / 2)
        return (self.return_shift + self.collecting_return) * self.scale_reward.scale - target

    def _outputs(self, features: Tensor, actions: Tensor, returns: Tensor, timestep: Tensor) -> Tensor:
        when = self.embed_timestep(timestep.minimum(self.last_timestep)) + self.embed_place.weight[: timestep.shape[1]]
        tokens = [self.embed_return(returns[..., None]), self.embed_observation(features), self.embed_action(actions)]
        # No prediction can see the last action, so its token is left out.
        sequence = (torch.stack(tokens, 2) + when[:, :, None]).flatten(1, 2)[:, :-1]
        return self.head(self.transformer(sequence, outputs=slice(1, None, 3)))

    def _vector(self, scaled_action: Tensor) -> Tensor:
        return nn.functional.one_hot(scaled_action, self.action_size).float() if self.discrete else scaled_action

    def _choice(self, outputs: Tensor, action_mask: Tensor | None) -> Distribution:
        if self.discrete:
            return legal_categorical(outputs, action_mask)
        return tanh_normal(outputs) if self.stochastic else TanhDelta(outputs)
