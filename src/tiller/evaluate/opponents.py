"""A trained team with some of its members replaced."""

from collections.abc import Sequence

from torch import nn

from tiller.core import Decision, Policy, Step, TillerError, Tree, team_members
from tiller.core.errors import require_known
from tiller.core.teams import group_of
from tiller.envs.episodes import policy_device
from tiller.nn import RandomPolicy


class PartlyRandom(nn.Module):
    """A team's `policy`, but for the members and groups `named`, which act at random."""

    def __init__(self, policy: Policy, named: Sequence[str]) -> None:
        super().__init__()
        if not (members := team_members(policy.specs)):
            raise TillerError("Only members of a team can be made random, and this policy is a lone agent.")
        named = [named] if isinstance(named, str) else named
        for name in named:
            require_known(name, dict.fromkeys([*members, *map(group_of, members)]), "a member or a group of this team")
        self.replaced = [name for name in members if name in named or group_of(name) in named]
        self.specs, self.policy = policy.specs, policy
        self.random = RandomPolicy(policy.specs).to(policy_device(policy))

    def initial_state(self, batch: int) -> Tree:
        return self.policy.initial_state(batch)

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        decision, drawn = self.policy.act(step, state, explore=explore), self.random.act(step, {}).action
        return Decision(action=decision.action | {name: drawn[name] for name in self.replaced}, state=decision.state)
