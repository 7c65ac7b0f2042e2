"""Exploration noise for continuous actions."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tiller import ops
from tiller.core.errors import TillerError
from tiller.core.specs import Box, Spec, flat_size, spec_leaves


class GaussianNoise(nn.Module):
    """Independent noise, `scale` z for standard normal z (Fujimoto et al. 2018).

    Each call gives a tree like the `action` spec, whose leaves are (*batch, *leaf.shape). Add it to the actions and
    clip them: it ignores the bounds. `scale` is a buffer, so it is checkpointed and `scale.fill_` anneals it.
    """

    scale: Tensor

    def __init__(
        self,
        action: Spec,
        *batch: int,
        scale: float = 0.1,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        for path, leaf in spec_leaves(action).items():
            if not isinstance(leaf, Box):
                raise TillerError(f"Noise needs continuous actions, but {path or 'the action'} is {leaf}.")
        if not scale >= 0:
            raise TillerError(f"scale must be at least 0, got {scale}.")
        self.action, self.batch = action, batch
        self._sizes = [flat_size(leaf) for leaf in spec_leaves(action).values()]
        self.register_buffer("scale", torch.tensor(float(scale), dtype=dtype, device=device))

    def forward(self, *, generator: torch.Generator | None = None) -> Any:
        """The noise for one step."""
        shape = (*self.batch, sum(self._sizes))
        normals = torch.randn(shape, dtype=self.scale.dtype, device=self.scale.device, generator=generator)
        return _as_tree(self.action, iter((self.scale * self._advance(normals)).split(self._sizes, -1)))

    def reset(self, rows: Tensor | None = None) -> None:
        """Start a new episode in the rows flagged in `rows`, (*batch), or in all. Independent noise is unaffected."""
        if rows is not None and rows.shape != self.batch:
            raise TillerError(f"rows must have the batch shape {self.batch}, got {tuple(rows.shape)}.")

    def _advance(self, normals: Tensor) -> Tensor:
        return normals


class OrnsteinUhlenbeckNoise(GaussianNoise):
    """Noise correlated in time: x += theta (mu - x) + sigma z, and the output is `scale` x (Lillicrap et al. 2016).

    Calls and shapes are those of `GaussianNoise`. x starts at `mu`, and is checkpointed as the buffer `state`,
    (*batch, action size). Where other libraries say damping and stddev, pass them as `theta` and `sigma`.
    """

    state: Tensor

    def __init__(
        self,
        action: Spec,
        *batch: int,
        theta: float = 0.15,
        sigma: float = 0.2,
        mu: float = 0.0,
        scale: float = 1.0,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(action, *batch, scale=scale, dtype=dtype, device=device)
        if not (0 <= theta <= 1 and sigma >= 0):
            raise TillerError(f"theta must be between 0 and 1, and sigma at least 0, got {theta} and {sigma}.")
        self.theta, self.sigma, self.mu = theta, sigma, mu
        self.register_buffer("state", self.scale.new_full((*batch, sum(self._sizes)), mu))

    def reset(self, rows: Tensor | None = None) -> None:
        """Put x back to `mu` in the rows flagged in `rows`, (*batch), or in all."""
        super().reset(rows)
        if rows is None:
            self.state.fill_(self.mu)
        else:
            self.state.masked_fill_(rows.to(self.state.device, torch.bool).unsqueeze(-1), self.mu)

    def _advance(self, normals: Tensor) -> Tensor:
        return self.state.copy_(
            ops.ornstein_uhlenbeck_step(self.state, normals, theta=self.theta, sigma=self.sigma, mu=self.mu)
        )


def _as_tree(spec: Any, parts: Iterator[Tensor]) -> Any:
    if isinstance(spec, Mapping):
        return {key: _as_tree(spec[key], parts) for key in sorted(spec)}
    part = next(parts)
    return part.reshape((*part.shape[:-1], *spec.shape))
