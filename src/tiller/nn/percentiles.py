"""A running measure of how widely returns range."""

import torch
from torch import Tensor, nn


class PercentileRange(nn.Module):
    """max(`floor`, S), where S follows the gap from the 5th to the 95th percentile at `rate` (Hafner et al., 2023).

    Dividing advantages by it shrinks large returns, and never scales up the noise in small ones.
    """

    def __init__(self, rate: float = 0.01, floor: float = 1.0) -> None:
        super().__init__()
        self.rate, self.floor = rate, floor
        self.levels = nn.Buffer(torch.tensor([0.05, 0.95]), persistent=False)
        self.gap = nn.Buffer(torch.tensor(0.0))

    def forward(self) -> Tensor:
        return self.gap.clamp(min=self.floor)

    @torch.no_grad()
    def update(self, values: Tensor) -> None:
        """Move towards the gap among `values`, of any shape."""
        low, high = values.flatten().quantile(self.levels)
        self.gap.lerp_(high - low, self.rate)
