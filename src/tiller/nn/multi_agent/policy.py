"""A policy for a team, in which each member acts on its own observation alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from tiller import ops
from tiller.core.batches import Decision, Step
from tiller.core.errors import TillerError, require_known
from tiller.core.protocols import Policy, Setup
from tiller.core.runtime.recording import opaque
from tiller.core.runtime.seeding import preserve_rng
from tiller.core.teams import Status, team_members
from tiller.core.trees import Tree, tree_dataclass
from tiller.nn.layers.encoders import Encoder
from tiller.nn.multi_agent.groups import AgentGroup, GroupMLP, find_groups
from tiller.nn.policies.mlp import DeterministicPolicy, MLPPolicy
from tiller.nn.scalers import ActionScaler, ObservationScaler


@tree_dataclass
class TeamView:
    """A batch of a team's observations as networks take it. Lists have an entry, (G, B, ...), for each group."""

    observations: list[Tree]
    action_masks: list[Tensor | None]
    present: list[Tensor]
    """(G, B, 1): whether a member acts, or would but for a time limit."""
    state: Tree


class TeamPolicy(nn.Module):
    """A `Policy` with an MLP for each member. Members with the same spaces form a group, which is one batched call.

    With `share_parameters`, those of a group whose names differ only in a final number have one MLP. An encoder is
    always shared by its group. Exploring draws a choice from its softmax, or with chance `epsilon` evenly. To a
    continuous action it adds Ornstein-Uhlenbeck noise in scaled units, which `theta` = 1 makes Gaussian.
    """

    def __init__(
        self,
        setup: Setup,
        hidden: Sequence[int] = (64, 64),
        *,
        share_parameters: bool = False,
        epsilon: float = 0.05,
        sigma: float = 0.1,
        theta: float = 1.0,
    ) -> None:
        super().__init__()
        self.specs, self.hidden, self.epsilon, self.sigma, self.theta = setup.specs, hidden, epsilon, sigma, theta
        self.groups = find_groups(setup, share_parameters)
        self._actors = [_Actor(group, hidden) for group in self.groups]
        self.actors = nn.ModuleList(self._actors)

    def view(self, observation: Tree) -> TeamView:
        """A batch of raw observations, scaled and stacked by group."""
        status = observation["status"].T[..., None]
        present = (status == Status.ACTING) | (status == Status.TRUNCATED)
        return TeamView(
            observations=[each.scale_observation(each.group.stack(observation["members"])) for each in self._actors],
            action_masks=[c.stack(observation["action_masks"]).bool() if c.choices else None for c in self.groups],
            present=[present[actor.places] for actor in self._actors],
            state=observation.get("state"),
        )

    def forward(self, view: TeamView) -> list[Tensor]:
        """For each group, (G, B, A): the logits of its choices end to end, or its actions before their tanh."""
        return [actor.net(actor.encoder(seen)) for actor, seen in zip(self._actors, view.observations, strict=True)]

    def scale_actions(self, action: Mapping[str, Tensor]) -> list[Tensor]:
        """Raw actions as a critic takes them: for each group (G, B, A), as one-hots or within [-1, 1]."""
        return [actor.as_vector(actor.group.stack(action)) for actor in self._actors]

    def best_actions(self, view: TeamView, outputs: list[Tensor], noise: float = 0.0) -> list[Tensor]:
        """The best legal actions in that form. Continuous ones get Gaussian `noise`, cut off at 0.5."""
        return [
            _each_choice(ops.best_one_hot, group, output, mask) if group.choices else _smoothed(output.tanh(), noise)
            for group, output, mask in zip(self.groups, outputs, view.action_masks, strict=True)
        ]

    def relaxed_actions(self, view: TeamView, outputs: list[Tensor], temperature: float = 1.0) -> list[Tensor]:
        """Actions in that form which pass gradients to `outputs`. A choice is a straight-through Gumbel-softmax."""

        def draw(logits: Tensor, mask: Tensor) -> Tensor:
            return ops.gumbel_softmax(ops.masked_log_softmax(logits, mask), temperature=temperature, hard=True)

        return [
            _each_choice(draw, group, output, mask) if group.choices else output.tanh()
            for group, output, mask in zip(self.groups, outputs, view.action_masks, strict=True)
        ]

    def initial_state(self, batch: int) -> Tree:
        device = self._actors[0].places.device
        return {
            f"noise_{i}": torch.zeros(batch, len(group.names), group.action_size, device=device)
            for i, group in enumerate(self.groups)
            if not group.choices
        }

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        """An action for every member, by name. Those of members that are not acting have no meaning."""

        def choose(logits: Tensor, mask: Tensor) -> Tensor:
            if explore:
                return ops.epsilon_greedy(logits + ops.gumbel_noise(logits), self.epsilon, mask)[..., None]
            return ops.best_index(logits, mask)[..., None]

        view, state, actions = self.view(step.observation), dict(state), dict[str, Tensor]()
        for i, (actor, output, mask) in enumerate(zip(self._actors, self(view), view.action_masks, strict=True)):
            group = actor.group
            if mask is not None:
                if not torch.compiler.is_compiling():
                    _require_legal_actions(group, mask, step.observation["status"].T[actor.places] == Status.ACTING)
                scaled = _each_choice(choose, group, output, mask).view(*mask.shape[:2], *actor.action_shape)
            elif explore:
                noise = state[f"noise_{i}"]
                noise = ops.ornstein_uhlenbeck_step(noise, torch.randn_like(noise), theta=self.theta, sigma=self.sigma)
                scaled, state[f"noise_{i}"] = output.tanh() + noise.transpose(0, 1), noise
            else:
                scaled = output.tanh()
            actions |= zip(group.names, actor.scale_action.inverse(scaled), strict=True)
        return Decision(action=actions, state=state)

    def member(self, name: object) -> Policy:
        """A copy of one member's part, as an ordinary policy of that member's own observation and action."""
        require_known(name := str(name), team_members(self.specs), "a member of this team")
        actor = next(actor for actor in self._actors if name in actor.group.names)
        group = actor.group
        alone: nn.Module
        with preserve_rng():
            if group.choices:
                alone = MLPPolicy(group.setup, self.hidden)
            else:
                alone = DeterministicPolicy(group.setup, self.hidden, sigma=self.sigma, theta=self.theta)
        network = group.networks[group.names.index(name)]
        tensors = {key: tensor for key, tensor in actor.state_dict().items() if not key.startswith("as_vector.")}
        alone.load_state_dict({key: t[network] if key.startswith("net.") else t for key, t in tensors.items()})
        return cast(Policy, alone.to(actor.places.device).train(self.training))


class _Actor(nn.Module):
    """One group's layers, under the names that they have in a lone agent's policy."""

    def __init__(self, group: AgentGroup, hidden: Sequence[int]) -> None:
        super().__init__()
        self.group, specs = group, group.setup.specs
        self.places = nn.Buffer(torch.tensor(group.places), persistent=False)
        self.scale_observation, self.scale_action = ObservationScaler(specs.observation), ActionScaler(specs.action)
        self.as_vector = ObservationScaler(specs.action) if group.choices else ActionScaler(specs.action)
        self.action_shape = getattr(specs.action, "shape", ())
        self.encoder = Encoder(group.setup)
        self.net = GroupMLP(group, self.encoder.features, group.action_size, hidden)


def _each_choice(
    function: Callable[[Tensor, Tensor], Tensor], group: AgentGroup, logits: Tensor, mask: Tensor | None
) -> Tensor:
    assert mask is not None
    if len(sizes := group.choices) == 1:
        return function(logits, mask)
    return torch.cat(list(map(function, logits.split(sizes, -1), mask.split(sizes, -1))), -1)


def _smoothed(action: Tensor, noise: float) -> Tensor:
    return (action + (noise * torch.randn_like(action)).clamp(-0.5, 0.5)).clamp(-1, 1) if noise else action


@opaque
def _require_legal_actions(group: AgentGroup, mask: Tensor, acting: Tensor) -> None:
    for part in mask.split(group.choices, -1):
        if (stuck := acting & ~part.any(-1)).any():
            name = group.names[int(stuck.nonzero()[0, 0])]
            raise TillerError(f"The action mask of '{name}' allows no action, so there is nothing to choose.")
