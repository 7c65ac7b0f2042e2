"""Action values for each member of a team."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from tiller.core.protocols import Setup
from tiller.core.specs import Specs
from tiller.core.trees import lookup
from tiller.nn.layers.encoders import Encoder
from tiller.nn.multi_agent.groups import AgentGroup, GroupMLP
from tiller.nn.multi_agent.policy import TeamPolicy, TeamView
from tiller.nn.scalers import ObservationScaler


class TeamCritic(nn.Module):
    """`critics` Q functions for each member of `policy`'s team, batched and shared as its actors are.

    Each sees its member's own observation and action. A `central` one (Lowe et al., 2017) also sees who is present,
    their actions, and the global state, or where there is none their observations.
    """

    def __init__(
        self, policy: TeamPolicy, hidden: Sequence[int] = (64, 64), *, critics: int = 1, central: bool = True
    ) -> None:
        super().__init__()
        self.central, groups = central, policy.groups
        encoders = [Encoder(group.setup) for group in groups]
        state_size = sum(len(group.names) * encoder.features for group, encoder in zip(groups, encoders, strict=True))
        self.read_state = None
        if central and "state" in policy.specs.observation:  # type: ignore[operator]
            state = lookup(policy.specs.observation, "state")
            encoder = Encoder(Setup(specs=Specs(observation=state, action={})))
            self.read_state, state_size = nn.Sequential(ObservationScaler(state), encoder), encoder.features
        places = [place for group in groups for place in group.places]
        action_owners = [place for group in groups for place in group.places for _ in range(group.action_size)]
        extra = state_size + len(places) + len(action_owners) if central else 0
        self._groups = [
            _Critics(group, encoder, extra, action_owners, hidden, critics)
            for group, encoder in zip(groups, encoders, strict=True)
        ]
        self.cohorts = nn.ModuleList(self._groups)  # Stored tensors have this name.
        self.order = nn.Buffer(torch.tensor(places).argsort(), persistent=False)
        self._weights = list(self.parameters())

    def forward(self, view: TeamView, actions: list[Tensor]) -> Tensor:
        """Each member's values of the team's scaled `actions`: (critics, B, M)."""
        return self._values(view, actions, actions, slice(None))

    def judge(self, view: TeamView, actions: list[Tensor], own: list[Tensor]) -> Tensor:
        """(B, M): each member's first value of taking its action in `own`, while the others keep to `actions`.

        No gradient reaches the critics' weights, which spares the backward pass half its products.
        """
        for weight in (weights := [weight for weight in self._weights if weight.requires_grad]):
            weight.requires_grad_(False)
        try:
            return self._values(view, actions, own, slice(1))[0]
        finally:
            for weight in weights:
                weight.requires_grad_(True)

    def _values(self, view: TeamView, actions: list[Tensor], own: list[Tensor], critics: slice) -> Tensor:
        features = [each.encoder(seen) for each, seen in zip(self._groups, view.observations, strict=True)]
        if self.central:
            joint = _side_by_side(actions, view.present)
            state_size = self.read_state(view.state) if self.read_state else _side_by_side(features, view.present)
            state_size = torch.cat([state_size, torch.cat(view.present).squeeze(-1).T], -1)
        values = []
        for each, seen, action in zip(self._groups, features, own, strict=True):
            others = [state_size.expand(len(seen), -1, -1), joint * each.others] if self.central else []
            inputs = torch.cat([seen, action, *others], -1)
            values.append(torch.cat([net(inputs) for net in list(each.nets)[critics]], -1))
        return torch.cat(values)[self.order].permute(2, 1, 0)


class _Critics(nn.Module):
    def __init__(
        self,
        group: AgentGroup,
        encoder: Encoder,
        extra: int,
        action_owners: list[int],
        hidden: Sequence[int],
        critics: int,
    ) -> None:
        super().__init__()
        self.encoder, inputs = encoder, encoder.features + group.action_size + extra
        self.nets = nn.ModuleList(GroupMLP(group, inputs, 1, hidden) for _ in range(critics))
        # A member's own action is blanked in the joint one, so that it can be varied alone.
        others = torch.tensor(action_owners) != torch.tensor(group.places)[:, None, None]
        self.others = nn.Buffer(others.float(), persistent=False)


def _side_by_side(parts: list[Tensor], present: list[Tensor]) -> Tensor:
    """From (G, B, F) for each group to one row for the whole team, with zeros for those who are not present."""
    return torch.cat([(part * here).transpose(0, 1).flatten(1) for part, here in zip(parts, present, strict=True)], -1)
