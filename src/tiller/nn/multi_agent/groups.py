"""Groups of the members of a team that have the same spaces. G of them are computed together, as (G, B, ...)."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tiller.core.errors import TillerError
from tiller.core.protocols import Setup
from tiller.core.specs import Discrete, MultiDiscrete, Specs, flat_size
from tiller.core.teams import group_of, member_specs, team_members
from tiller.core.trees import Tree, map_tree
from tiller.nn.layers.mlp import MLP


@dataclasses.dataclass(frozen=True, kw_only=True)
class AgentGroup:
    names: list[str]
    places: list[int]
    """Where each member stands on the team's axis of members."""
    networks: list[int]
    """The network that each member uses."""
    setup: Setup
    """As for one of these members alone."""

    @property
    def action_size(self) -> int:
        return flat_size(self.setup.specs.action)

    @property
    def choices(self) -> list[int]:
        """The size of each choice that an action is made of. A continuous action has none."""
        action = self.setup.specs.action
        if isinstance(action, MultiDiscrete):
            return list(action.sizes)
        return [action.n] if isinstance(action, Discrete) else []

    def stack(self, by_name: Mapping[str, Tree]) -> Tree:
        return map_tree(lambda *parts: torch.stack(parts), *(by_name[name] for name in self.names))


def find_groups(setup: Setup, share_parameters: bool) -> list[AgentGroup]:
    if not (members := team_members(setup.specs)):
        raise TillerError(
            "This agent is a team, and needs a PettingZoo parallel environment, such as --env mpe2.simple_spread_v4."
            " For a lone agent, use td3, sac or dqn."
        )
    kinds: list[Specs] = []
    for name in members:
        if isinstance((specs := member_specs(setup.specs, name)).action, Mapping):
            raise TillerError(f"The action of '{name}' must be continuous, discrete or multi-discrete, not a dict.")
        if specs not in kinds:
            kinds.append(specs)
    groups = []
    for specs in kinds:
        names = [name for name in members if member_specs(setup.specs, name) == specs]
        owners = [group_of(name) if share_parameters else name for name in names]
        groups.append(
            AgentGroup(
                names=names,
                places=list(map(members.index, names)),
                networks=list(map(list(dict.fromkeys(owners)).index, owners)),
                setup=Setup(specs=specs, encoder=setup.encoder),
            )
        )
    return groups


class GroupMLP(MLP):
    """Maps (G, B, inputs) to (G, B, outputs), each member by the network that it uses."""

    def __init__(self, group: AgentGroup, inputs: int, outputs: int, hidden: Sequence[int], **mlp: Any) -> None:
        super().__init__(inputs, outputs, hidden, members=max(group.networks) + 1, **mlp)
        shared = self.members != len(group.names)
        self.networks = nn.Buffer(torch.tensor(group.networks), persistent=False) if shared else None

    def forward(self, x: Tensor) -> Tensor:  # type: ignore[override]
        if self.members == 1:  # One tall product is faster than several with copies of the same weights.
            return super().forward(x.flatten(0, 1)).view(*x.shape[:2], -1)
        return super().forward(x, per_member=True, subset=self.networks)
