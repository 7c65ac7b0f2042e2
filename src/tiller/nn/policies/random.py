"""A policy that ignores what it sees."""

from typing import cast

from torch import nn

from tiller.core.batches import Decision, Step
from tiller.core.specs import Box, Specs, flat_size
from tiller.core.teams import Status, member_specs, team_members
from tiller.core.trees import Tree
from tiller.nn.policies.mlp import discrete_choice, require_legal_action
from tiller.nn.scalers import ActionScaler


class RandomPolicy(nn.Module):
    """A `Policy` that draws evenly from the legal actions, or from within the bounds, whether exploring or not."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.specs = specs
        self.members = nn.ModuleList(RandomPolicy(member_specs(specs, name)) for name in team_members(specs))
        self.scale_action = None if self.members else ActionScaler(specs.action)

    def initial_state(self, batch: int) -> Tree:
        return {}

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        if self.scale_action is None:
            return Decision(action=self._team_action(step), state=state)
        require_legal_action(step, self.specs.action)
        spec, blank = self.specs.action, step.reward.new_zeros(len(step.reward), flat_size(self.specs.action))
        action = (
            blank.uniform_(-1, 1) if isinstance(spec, Box) else discrete_choice(blank, spec, step.action_mask).sample()
        )
        return Decision(action=self.scale_action.inverse(action), state=state)

    def _team_action(self, step: Step) -> Tree:
        masks, idle = step.observation.get("action_masks", {}), step.observation["status"] != Status.ACTING
        action = {}
        for i, (name, member) in enumerate(zip(team_members(self.specs), self.members, strict=True)):
            mask = masks[name].bool() | idle[:, i, None] if name in masks else None
            alone = Step(observation=None, reward=step.reward, action_mask=mask)
            action[name] = cast(RandomPolicy, member).act(alone, {}).action
        return action
