"""A policy that ignores what it sees."""

from torch import nn

from tiller.core.batches import Decision, Step
from tiller.core.specs import Box, Specs, flat_size
from tiller.core.trees import Tree
from tiller.nn.policies import discrete_choice, require_legal_action
from tiller.nn.scalers import ActionScaler


class RandomPolicy(nn.Module):
    """A `Policy` that draws evenly from the legal actions, or from within the bounds, whether exploring or not."""

    def __init__(self, specs: Specs) -> None:
        super().__init__()
        self.specs, self.scale_action = specs, ActionScaler(specs.action)

    def initial_state(self, batch: int) -> Tree:
        return {}

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        require_legal_action(step, self.specs.action)
        spec, blank = self.specs.action, step.reward.new_zeros(len(step.reward), flat_size(self.specs.action))
        action = (
            blank.uniform_(-1, 1) if isinstance(spec, Box) else discrete_choice(blank, spec, step.action_mask).sample()
        )
        return Decision(action=self.scale_action.inverse(action), state=state)
