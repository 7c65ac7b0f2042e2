"""A running measure of how widely returns range."""

import math

import torch
from torch import Tensor, nn

from tiller.core.distributed.collectives import mean_over_ranks


class PercentileRange(nn.Module):
    """max(`floor`, S), where S follows the gap from the 5th to the 95th percentile at `rate` (Hafner et al., 2023).

    Dividing advantages by it shrinks large returns, and never scales up the noise in small ones.
    """

    def __init__(self, rate: float = 0.01, floor: float = 1.0) -> None:
        super().__init__()
        self.rate, self.floor = rate, floor
        self.gap = nn.Buffer(torch.tensor(0.0))

    def forward(self) -> Tensor:
        return self.gap.clamp(min=self.floor)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Move towards the gap among `values`, of any shape."""
        ordered = values.flatten().sort().values  # `quantile` would read its levels to the host, to check them.
        low, high = (_at(ordered, level * (len(ordered) - 1)) for level in (0.05, 0.95))
        self.gap.lerp_(mean_over_ranks(high - low), self.rate)


def _at(ordered: Tensor, place: float) -> Tensor:
    return ordered[int(place)].lerp(ordered[math.ceil(place)], place % 1)
