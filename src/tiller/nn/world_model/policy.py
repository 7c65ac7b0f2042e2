"""A policy that acts from the state of a world model."""

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from tiller import ops
from tiller.core.batches import Decision, Step
from tiller.core.protocols import Setup
from tiller.core.specs import flat_size
from tiller.core.trees import Tree
from tiller.nn.policies.mlp import legal_categorical, log_probs_of, require_legal_action
from tiller.nn.world_model.model import WorldModel, WorldModelShape
from tiller.nn.world_model.rssm import normed_mlp


class LatentPolicy(nn.Module):
    """A `Policy` that tracks the state of its `model`, and chooses from that state alone (Hafner et al., 2023).

    Unless it explores, it takes the likeliest latents as well as the likeliest action, and so draws nothing.
    """

    def __init__(self, setup: Setup, shape: WorldModelShape) -> None:
        super().__init__()
        self.specs, self.uniform_mix = setup.specs, shape.uniform_mix
        self.model = WorldModel(setup, shape)
        outputs = self.model.choices or 2 * flat_size(setup.specs.action)
        self.actor = normed_mlp(self.model.rssm.size, outputs, (shape.width,) * shape.layers, output_scale=0.01)

    def forward(self, states: Tensor, action_mask: Tensor | None = None) -> Distribution:
        """The distribution of the scaled action. A continuous one is normal, with a deviation from 0.1 to 1."""
        outputs = self.actor(states)
        if not self.model.choices:
            mean, free = outputs.chunk(2, -1)
            normal = Normal(mean.tanh(), 0.1 + 0.9 * (free + 2).sigmoid(), validate_args=False)
            return Independent(normal, 1, validate_args=False)
        even = ops.masked_softmax(torch.zeros_like(outputs), action_mask)
        probs = ops.masked_softmax(outputs, action_mask).lerp(even, self.uniform_mix)
        return legal_categorical(probs.clamp(min=1e-30).log(), action_mask)

    def initial_state(self, batch: int) -> Tree:
        like = self.model.rssm.mix.bias
        return {
            "latent": like.new_zeros(batch, self.model.rssm.size),
            "action": like.new_zeros(batch, flat_size(self.specs.action)),
        }

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        require_legal_action(step)
        model = self.model
        embedding = model.embed(model.signals(step.observation))
        latent, _ = model.rssm.observe(state["latent"], state["action"], embedding, sample=explore)
        choice = self(latent, step.action_mask)
        action = draw(choice) if explore else choice.mode
        state = {"latent": latent, "action": model.action_vector(action)}
        return Decision(action=model.scale_action.inverse(action), state=state, log_probs=log_probs_of(choice))

    @torch.no_grad()
    def imagine(self, start: Tensor, horizon: int, *, masked: bool = False) -> tuple[Tensor, Tensor, Tensor | None]:
        """From states (N, size): `horizon` + 1 states, and the `horizon` actions drawn between them.

        If `masked`, only actions that the model takes to be legal are drawn, and their masks come third.
        """
        states, actions, masks = [start], [], []
        for _ in range(horizon):
            masks.append(self.model.flags(states[-1])[:, 1:] > 0 if masked else None)
            actions.append(draw(self(states[-1], masks[-1])))
            states.append(self.model.rssm.imagine(states[-1], self.model.action_vector(actions[-1])))
        return torch.stack(states, 1), torch.stack(actions, 1), torch.stack(masks, 1) if masked else None  # type: ignore[arg-type]


def draw(choice: Distribution) -> Tensor:
    """A sample, without the checks of torch's own, which read the device."""
    if isinstance(choice, Categorical):
        return choice.sample()
    return choice.mean + choice.stddev * torch.randn_like(choice.mean)
