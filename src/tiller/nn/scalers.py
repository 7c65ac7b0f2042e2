"""Scalers between an environment's units and a network's. Their constants are buffers, saved with the policy."""

import math
import operator
from collections.abc import Mapping
from typing import Literal, Self, TypeAlias, get_args

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from tiller.core.distributed.collectives import moments_over_ranks
from tiller.core.errors import TillerError, require_known
from tiller.core.specs import Box, Discrete, Leaf, MultiDiscrete, PolicyBounds, Spec, flat_size, spec_leaves
from tiller.core.statistics import Moments, Statistics
from tiller.core.trees import Tree, lookup

RewardScaling: TypeAlias = Literal["return-range", "standard", "unit-free", "none"]


def scaled_spec(spec: Spec) -> Spec:
    """An observation spec as a network sees it: float leaves keyed by dotted path, discrete ones as one-hots."""
    leaves = {
        path: Box(leaf.shape if isinstance(leaf, Box) else (flat_size(leaf),))
        for path, leaf in spec_leaves(spec).items()
    }
    return leaves if isinstance(spec, Mapping) else leaves[""]


_REWARD_BUFFERS = operator.itemgetter("scale", "shift", "low", "high")  # As attributes they cost more than the sums.


class ObservationScaler(nn.Module):
    """Maps raw observations (..., *shape) to float32 ones that follow `scaled_spec(spec)`.

    A continuous leaf becomes (x - mean) / deviation ("standard"), or has its range mapped to [-1, 1] ("min-max"), from
    `moments` by dotted path; without them it passes unchanged. A constant element gets the divisor 1. An image is
    divided by 255, and a discrete leaf becomes a one-hot. With "running", the mean and deviation are those of all that
    `update` has been shown, and results are clipped to 10 deviations. A call never changes the scaler.
    """

    def __init__(
        self,
        spec: Spec,
        moments: Mapping[str, Moments] | None = None,
        method: Literal["standard", "min-max", "running"] = "standard",
    ) -> None:
        super().__init__()
        require_known(method, ("standard", "min-max", "running"), "a way to scale observations")
        leaves = spec_leaves(spec)
        self.paths = list(leaves)
        self.leaves = nn.ModuleList(
            RunningScaler(leaf.shape, clip=10)
            if method == "running" and isinstance(leaf, Box) and not leaf.is_image
            else _LeafScaler(leaf, (moments or {}).get(path), method)
            for path, leaf in leaves.items()
        )

    def forward(self, observation: Tree) -> Tree:
        scaled = {path: leaf(lookup(observation, path)) for path, leaf in zip(self.paths, self.leaves, strict=True)}
        return scaled.get("", scaled)

    def update(self, observation: Tree, mask: Tensor | None = None) -> None:
        """Add a batch of raw observations, or those where `mask` is set, to the statistics of a "running" scaler."""
        for path, leaf in zip(self.paths, self.leaves, strict=True):
            if isinstance(leaf, RunningScaler):
                leaf.update(lookup(observation, path), mask)


class RunningScaler(nn.Module):
    """x -> (x - mean) / deviation for values of one `shape`, over all that `update` has seen (Chan et al., 1979).

    An element that has not varied gets the divisor 1. `update` does nothing in eval mode.
    """

    def __init__(self, shape: tuple[int, ...] = (), clip: float = math.inf) -> None:
        super().__init__()
        self.clip = clip
        self.count = nn.Buffer(torch.tensor(0))
        self.centre, self.variance, self.spread = (_buffer(np.full(shape, value)) for value in (0, 0, 1))

    def forward(self, x: Tensor) -> Tensor:
        _require_shape(x, self.centre.shape, "value")
        x = x.float() if x.dtype == torch.bool else x
        return ((x - self.centre) / self.spread).float().clamp(-self.clip, self.clip)

    def inverse(self, scaled: Tensor) -> Tensor:
        return self.centre.addcmul(scaled, self.spread)

    @torch.no_grad()
    def update(self, x: Tensor, mask: Tensor | None = None) -> None:
        """Take in values (..., *shape), or those where `mask` (...) is set, from every rank of the run."""
        _require_shape(x, self.centre.shape, "value")
        rows = x.reshape(-1, *self.centre.shape).float()
        if not self.training or not len(rows):
            return
        count, mean, variance = moments_over_ranks(rows, mask)
        share, shift = count / self.count.add_(count).clamp(min=1), mean - self.centre
        self.centre += share * shift
        self.variance.lerp_(variance, share).add_(share * (1 - share) * shift.square())
        deviation = self.variance.sqrt()
        self.spread.copy_(deviation.where(deviation > torch.finfo(torch.float32).eps * self.centre.abs(), 1))


class _LeafScaler(nn.Module):
    def __init__(self, spec: Leaf, moments: Moments | None, method: str) -> None:
        super().__init__()
        self.spec = spec
        if isinstance(spec, Box) and not spec.is_image:
            # A reading such as a timestamp varies in digits that float32 does not hold.
            dtype = torch.float64 if spec.dtype in ("float64", "int64") else torch.float32
            centre, spread = np.zeros(spec.shape), np.ones(spec.shape)
            if moments and method == "standard":
                centre, spread = moments.mean, _divisor(moments.std, moments, dtype)
            elif moments:
                centre = (moments.max + moments.min) / 2
                spread = _divisor((moments.max - moments.min) / 2, moments, dtype)
            self.centre, self.spread = _buffer(centre, dtype), _buffer(spread, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.spec, Discrete):
            return nn.functional.one_hot(x.long() - self.spec.start, self.spec.n).float()
        _require_shape(x, self.spec.shape, "observation")
        if isinstance(self.spec, MultiDiscrete):
            choices = zip(x.long().unbind(-1), self.spec.starts, self.spec.sizes, strict=True)
            return torch.cat([nn.functional.one_hot(value - start, n) for value, start, n in choices], -1).float()
        x = x.float() if x.dtype == torch.bool else x
        return x / 255 if self.spec.is_image else ((x - self.centre) / self.spread).float()


class ActionScaler(nn.Module):
    """Maps a continuous action within its bounds to a flat vector in [-1, 1], and a discrete one to an index from 0."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        if isinstance(spec, Mapping):
            raise TillerError(
                "Actions must be continuous, discrete or multi-discrete, not a dict. A team needs maddpg."
            )
        self.spec = spec
        if isinstance(spec, Box):
            if not (np.isfinite(spec.low).all() and np.isfinite(spec.high).all()):
                raise TillerError("Continuous actions need finite bounds.")
            self.low, self.high = map(_buffer, _rounded_inwards(spec.low.ravel(), spec.high.ravel()))
        else:
            self.start = nn.Buffer(
                torch.tensor(spec.start if isinstance(spec, Discrete) else spec.starts), persistent=False
            )

    def forward(self, action: Tensor) -> Tensor:
        """From the environment's units. An action past a bound counts as on it."""
        if not isinstance(self.spec, Box):
            return action.long() - self.start
        _require_shape(action, self.spec.shape, "action")
        flat = action.reshape(*action.shape[: action.dim() - len(self.spec.shape)], len(self.low)).float()
        width = self.high - self.low
        flat = flat if isinstance(self.spec, PolicyBounds) else flat.clamp(self.low, self.high)
        return (2 * flat - self.low - self.high) / width.where(width > 0, 1)

    def inverse(self, scaled: Tensor) -> Tensor:
        """To the environment's units, always within the bounds."""
        if not isinstance(self.spec, Box):
            return scaled + self.start
        flat = self.low.lerp(self.high, (scaled + 1) / 2).clamp(self.low, self.high)
        return flat.reshape((*scaled.shape[:-1], *self.spec.shape))


class RewardScaler(nn.Module):
    """r -> scale * (clip(r, low, high) + shift), elementwise."""

    def __init__(self, scale: float = 1.0, shift: float = 0.0, low: float = -math.inf, high: float = math.inf) -> None:
        super().__init__()
        if low > high:
            raise TillerError(f"low must not exceed high, got {low} and {high}.")
        # Finite, so that a checkpoint with any infinity in it can be taken as broken.
        largest = torch.finfo(torch.float32).max
        self.scale, self.shift = _buffer(scale), _buffer(shift)
        self.low, self.high = _buffer(max(low, -largest)), _buffer(min(high, largest))

    @classmethod
    def named(cls, method: RewardScaling, statistics: Statistics | None) -> Self:
        """A scaler fitted to the logs, or one that changes nothing if there are none.

        "standard" gives the logged rewards mean 0 and deviation 1. "unit-free" does too, but keeps the mean where
        episodes terminate, since it is then a part of the task. "return-range" puts the best and the worst logged
        return 1,000 apart (Kostrikov et al., 2021).
        """
        require_known(method, get_args(RewardScaling), "a way to scale rewards")
        if statistics is None or method == "none":
            return cls()
        rewards, returns = statistics.rewards, statistics.returns
        if method == "unit-free" and statistics.terminates:
            return cls(scale=1 / (math.hypot(rewards.mean, rewards.std) or 1))
        if method in ("standard", "unit-free"):
            return cls(scale=1 / float(_divisor(rewards.std, rewards)), shift=-float(rewards.mean))
        # With a single episode there is no range, and the size of its return is the only measure of the units.
        return cls(scale=1000 / (float(returns.max - returns.min) or abs(float(returns.max)) or 1000))

    def forward(self, reward: Tensor) -> Tensor:
        scale, shift, low, high = _REWARD_BUFFERS(self._buffers)
        if reward.device != scale.device:  # Samplers scale on the host, wherever the agent lives.
            scale, shift, low, high = (each.to(reward.device) for each in (scale, shift, low, high))
        return (reward.clamp(low, high) + shift) * scale


def _rounded_inwards(low: npt.NDArray[np.float64], high: npt.NDArray[np.float64]) -> tuple[npt.ArrayLike, ...]:
    """Bounds in float32, in which the nearest number to 0.1 lies past 0.1."""
    least, most = low.astype(np.float32), high.astype(np.float32)
    least = np.where(least < low, np.nextafter(least, most), least)
    return least, np.where(most > high, np.nextafter(most, least), most)


def _divisor(
    spread: npt.NDArray[np.float64], moments: Moments, dtype: torch.dtype = torch.float32
) -> npt.NDArray[np.float64]:
    """`spread`, or 1 where the values differ by no more than rounding."""
    rounding = max(torch.finfo(dtype).eps, 1e-13)
    return np.where(moments.max - moments.min > rounding * np.abs(moments.mean), spread, 1.0)


def _buffer(values: npt.ArrayLike, dtype: torch.dtype = torch.float32) -> Tensor:
    return nn.Buffer(torch.tensor(np.array(values), dtype=dtype))


def _require_shape(x: Tensor, shape: tuple[int, ...], what: str) -> None:
    if x.shape[x.dim() - len(shape) :] != shape:
        raise TillerError(f"Each {what} must have shape {tuple(shape)}, but the batch has shape {tuple(x.shape)}.")
