"""A causal transformer."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from tiller.core.errors import TillerError
from tiller.core.runtime.recording import opaque
from tiller.nn.layers.linear import Linear


class CausalTransformer(nn.Module):
    """Pre-norm blocks of causal self-attention and a ReLU feed-forward four times as wide (Radford et al., 2019).

    Maps tokens (..., L, width) to (..., L, width). No token sees a later one, so finite padding at the end changes
    nothing before it. Positions are the caller's to embed.
    """

    def __init__(self, width: int, layers: int, heads: int = 1, dropout: float = 0.0) -> None:
        super().__init__()
        if width % heads:
            raise TillerError(f"The width ({width}) must be a multiple of the number of heads ({heads}).")
        if not 0 <= dropout < 1:
            raise TillerError(f"dropout must be at least 0 and below 1, got {dropout}.")
        self.dropout = _Dropout(dropout)
        self.blocks = nn.ModuleList(_Block(width, heads, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)

    def forward(self, tokens: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Equal to `self(tokens)[..., outputs, :]`, but the last block spends nothing on the other positions."""
        x = self.dropout(tokens)
        future = x.new_full((x.shape[-2], x.shape[-2]), -math.inf).triu_(1)
        for i, block in enumerate(self.blocks, start=1):
            x = block(x, future, outputs if i == len(self.blocks) else slice(None))
        return self.norm(x)


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.feed_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.mix = (Linear(width, width, hidden=True) for _ in range(4))
        self.widen, self.narrow = Linear(width, 4 * width, hidden=True), Linear(4 * width, width, hidden=True)
        self.dropout = _Dropout(dropout)

    def forward(self, x: Tensor, future: Tensor, outputs: slice) -> Tensor:
        normed = self.attention_norm(x)
        if self.query.fast_dtype == torch.bfloat16:  # The softmax and the residual stream stay in fp32.
            normed = normed.bfloat16()
        if outputs == slice(None):
            asking = normed
        else:
            x, asking, future = x[..., outputs, :], normed[..., outputs, :], future[outputs]
        query, key, value = (
            projected.unflatten(-1, (self.heads, -1)).transpose(-2, -3)
            for projected in (self.query(asking), self.key(normed), self.value(normed))
        )
        weights = future.add(query @ key.mT, alpha=query.shape[-1] ** -0.5).softmax(-1)
        attended = (self.dropout(weights).to(value.dtype) @ value).transpose(-2, -3).flatten(-2)
        x = self.dropout(self.mix(attended).to(x.dtype), onto=x)
        fed = self.narrow(self.widen(self.feed_norm(x).to(normed.dtype)).relu())
        return self.dropout(fed.to(x.dtype), onto=x)


class _Dropout(nn.Dropout):
    """Dropout from 16 random bits an element, seeded by torch's generator, which is itself slow on a CPU."""

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """The result is added `onto` a tensor in the same pass."""
        if not (self.training and self.p and x.is_cpu) or x.dtype != torch.float32 or torch.compiler.is_compiling():
            x = super().forward(x) if self.training else x
            return x if onto is None else onto + x
        dropped = min(round(self.p * 2**16), 2**16 - 1)
        gain = _kept(x.numel(), dropped).view(x.shape).float().mul_(2**16 / (2**16 - dropped))
        return x * gain if onto is None else onto.addcmul(x, gain)


@opaque
def _kept(count: int, dropped: int) -> Tensor:
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4)).view(np.uint16)
    return torch.from_numpy((bits[:count] >= dropped).view(np.uint8))
