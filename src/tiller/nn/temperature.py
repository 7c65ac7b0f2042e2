"""A learned weight for an entropy bonus."""

import math

import torch
from torch import Tensor, nn

from tiller import ops


class Temperature(nn.Module):
    """A positive weight that rises while a policy's entropy is below `target` (Haarnoja et al., 2018)."""

    def __init__(self, target: float, initial: float = 1.0) -> None:
        super().__init__()
        self.target = target
        self.log = nn.Parameter(torch.tensor(math.log(initial)))

    def forward(self) -> Tensor:
        """The weight, with no gradient."""
        return self.log.detach().exp()

    def loss(self, entropy: Tensor, action_mask: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """ln(weight) * mean(entropy - target), over the steps (...) that `mask` keeps.

        Under an `action_mask` (..., n) the target is at most half of what the legal actions allow, since a target out
        of reach would raise the weight without end.
        """
        target = (
            self.target if action_mask is None else (action_mask.sum(-1).clamp(min=1).log() / 2).clamp(max=self.target)
        )
        excess = entropy.detach() - target
        return self.log * (excess.mean() if mask is None else ops.masked_mean(excess, mask))
