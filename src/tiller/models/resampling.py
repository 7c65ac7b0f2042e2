"""Which stretches of the logs are held out, and how each member weighs the others."""

import numpy as np
import torch
from torch import Tensor

from tiller.core import to_torch
from tiller.models.steps import VITAL, LoggedSteps, ages

_FEWEST_EPISODES, _FEWEST_BLOCKS, _USUAL_BLOCKS, _LONGEST_BLOCK, _MOST_DRAWS = 5, 5, 14, 256, 2_000_000


class Resampling:
    """The logs fall into blocks: whole episodes, or pieces of a stretch that hold `horizon` steps if they can.

    Each member gives each fitted block a random weight (Rubin, 1981), so members differ as fits to other logs would.
    """

    def __init__(self, steps: LoggedSteps, members: int, horizon: int = 1) -> None:
        if steps.data.task is None and steps.data.episodes >= _FEWEST_EPISODES:
            first, share = steps.age == 0, 0.1
        else:
            length = max(
                min(len(steps) // _USUAL_BLOCKS, _LONGEST_BLOCK), min(3 * horizon // 2, len(steps) // _FEWEST_BLOCKS)
            )
            first, share = (steps.age == 0) | ((steps.age % max(length, 1) == 0) & (2 * steps.left >= length)), 0.15
        block = first.cumsum(0) - 1
        count = int(block[-1]) + 1
        # A block with much of an action's movement, such as the one step of a step test, is never held out.
        is_vital = (torch.zeros(count, steps.actions).index_add_(0, block, steps.move_shares()) > VITAL).any(1)
        order = (torch.rand(count) + is_vital).argsort()
        held = torch.isin(block, order[: min(max(int(share * count), 1 + (count > _FEWEST_BLOCKS)), count - 1)])
        self.held_out, self.fitted = ((side & steps.is_step).nonzero()[:, 0] for side in (held, ~held))
        self.reach, self.reach_in_block = (_reach(steps, groups) for groups in (held, block))
        """How many steps with a known outcome follow on from each row, on its own side or in its own block."""
        self.block, self._weights = block, torch.empty(members, count, dtype=torch.float64).exponential_()

    def weights(self, rows: Tensor) -> Tensor:
        """(members, rows), with a mean of 1."""
        weights = self._weights[:, self.block[rows]]
        return weights / weights.mean(1, keepdim=True)

    def pools(self, rows: Tensor) -> Tensor:
        """(members, N): `rows`, each repeated in proportion to its weight."""
        count = min(8 * len(rows), _MOST_DRAWS)
        marks = ((torch.arange(count, dtype=torch.float64) + 0.5) * len(rows) / count).repeat(len(self._weights), 1)
        return rows[torch.searchsorted(self.weights(rows).cumsum(1), marks).clamp(max=len(rows) - 1)]


def _reach(steps: LoggedSteps, groups: Tensor) -> Tensor:
    ends = np.append((groups[1:] != groups[:-1]).numpy(), True)
    return steps.left.minimum(to_torch(ages(ends[::-1])[::-1] + 1))


def draw(pools: Tensor, count: int) -> Tensor:
    """(members, count): rows from each member's own pool."""
    return pools.gather(1, torch.randint(pools.shape[1], (len(pools), count)))
