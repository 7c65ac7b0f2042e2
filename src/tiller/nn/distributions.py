"""Distributions over bounded actions and over binned numbers."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution
from torch.nn import functional

from tiller import ops
from tiller.core.errors import TillerError
from tiller.ops.two_hot import two_hot_neighbours


class LeanCategorical(Categorical):
    """Torch's `Categorical` from log-probabilities, without its second normalising or checks that read the device."""

    def __init__(self, log_probs: Tensor) -> None:
        self.logits = self._param = log_probs
        self._num_events = log_probs.shape[-1]
        Distribution.__init__(self, log_probs.shape[:-1], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "LeanCategorical":
        return LeanCategorical(self.logits.expand(*batch_shape, -1))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        logits = (
            self.logits.detach().expand(*sample_shape, *self.logits.shape) if sample_shape else self.logits.detach()
        )
        return (logits + ops.gumbel_noise(logits)).argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape != self.batch_shape:
            return super().log_prob(value)
        return self.logits.gather(-1, value.long().unsqueeze(-1)).squeeze(-1)


class TwoHot(Distribution):
    """A number predicted as a softmax over `bins` (K,), from `logits` (..., K) (Hafner et al. 2023).

    `tiller.ops.two_hot_bins` makes even or symexp-spaced bins. Values are in their own units either way.
    """

    def __init__(self, logits: Tensor, bins: Tensor) -> None:
        if bins.ndim != 1 or logits.shape[-1:] != bins.shape:
            raise TillerError(f"Expected logits (..., K), bins (K,), got {tuple(logits.shape)}, {tuple(bins.shape)}.")
        self.logits, self.bins = logits, bins
        super().__init__(logits.shape[:-1], validate_args=False)

    @property
    def mean(self) -> Tensor:
        """sum_k p[k] bins[k], with shape (...)."""
        return ops.two_hot_decode(self.logits.softmax(-1), self.bins)

    @property
    def mode(self) -> Tensor:
        """The most likely bin, with shape (...)."""
        return self.bins[ops.best_index(self.logits)].to(self.logits.dtype)

    def sample(self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None) -> Tensor:
        """Bins drawn from the softmax, with shape (*sample_shape, ...)."""
        logits = self.logits.detach().expand(*sample_shape, *self.logits.shape)
        return self.bins[ops.best_index(logits + ops.gumbel_noise(logits, generator=generator))].to(logits.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        """sum_k two_hot(value)[k] ln p[k], with the shape of `value`. Its negative is the training loss."""
        _check_value(value, self.batch_shape)
        log_probs = self.logits.log_softmax(-1).clamp(min=torch.finfo(self.logits.dtype).min)
        index, weights = two_hot_neighbours(value, self.bins)
        return (weights * log_probs.expand(*value.shape, -1).gather(-1, index)).sum(-1).to(log_probs.dtype)

    def __repr__(self) -> str:
        return f"TwoHot(logits: {tuple(self.logits.shape)})"


class _Squashed(Distribution):
    """Actions that tanh brings within bounds. The last axis of `loc` is the action."""

    has_rsample = True

    def __init__(self, loc: Tensor, low: float | Tensor = -1.0, high: float | Tensor = 1.0) -> None:
        if loc.ndim == 0:
            raise TillerError("loc needs a last axis for the action, got a scalar.")
        # Reading tensor bounds would wait for the device, so only numbers are checked.
        if not isinstance(low, Tensor) and not isinstance(high, Tensor) and not -math.inf < low < high < math.inf:
            raise TillerError(f"The bounds must be finite with low < high, got {low} and {high}.")
        self.loc, self.low, self.high = loc, _per_action("low", low, loc), _per_action("high", high, loc)
        self._unit = not isinstance(low, Tensor) and not isinstance(high, Tensor) and (low, high) == (-1, 1)
        super().__init__(loc.shape[:-1], loc.shape[-1:], validate_args=False)

    @property
    def _centre(self) -> Tensor:
        return (self.high + self.low) / 2

    @property
    def _radius(self) -> Tensor:
        return (self.high - self.low) / 2

    @property
    def mode(self) -> Tensor:
        """The action without noise, `squash(loc)`."""
        return self.squash(self.loc)

    def squash(self, pre_tanh: Tensor) -> Tensor:
        """(low + high) / 2 + (high - low) / 2 tanh(pre_tanh), never past the bounds, even by rounding."""
        _check_value(pre_tanh, self.loc.shape)
        if self._unit:
            return pre_tanh.tanh()
        return torch.addcmul(self._centre, self._radius, pre_tanh.tanh()).clamp(self.low, self.high)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(loc: {tuple(self.loc.shape)})"


class TanhNormal(_Squashed):
    """`squash(u)` for u ~ Normal(loc, scale), independently along the last axis (Haarnoja et al. 2018).

    `loc` is (..., A). `scale`, `low` and `high` are each a number, (A,) or (..., A); the bounds are finite, with
    low < high. Actions are (..., A), and log-probabilities are summed over the action: (...).
    """

    def __init__(
        self, loc: Tensor, scale: float | Tensor, low: float | Tensor = -1.0, high: float | Tensor = 1.0
    ) -> None:
        super().__init__(loc, low, high)
        if not isinstance(scale, Tensor) and not scale > 0:
            raise TillerError(f"scale must be above 0, got {scale}.")
        self.scale = _per_action("scale", scale, loc)
        self._latest: tuple[Tensor, Tensor] | None = None

    def rsample_pre_tanh(self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None) -> Tensor:
        """A differentiable draw of u. Store this rather than the action to score it exactly later, as PPO must."""
        # torch.randn, given the generator argument, fails to compile once the batch size varies.
        noise = self.loc.new_empty((*sample_shape, *self.loc.shape)).normal_(generator=generator)
        return torch.addcmul(self.loc, self.scale, noise)

    def rsample(self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None) -> Tensor:
        """A differentiable action, with shape (*sample_shape, ..., A)."""
        pre_tanh = self.rsample_pre_tanh(sample_shape, generator=generator)
        action = self.squash(pre_tanh)
        self._latest = action, pre_tanh
        return action

    def sample(self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None) -> Tensor:
        """Like `rsample`, without gradients."""
        with torch.no_grad():
            return self.rsample(sample_shape, generator=generator)

    def log_prob(self, value: Tensor) -> Tensor:
        """The log-density of an action, which is finite on the bounds.

        Rounding makes tanh impossible to invert there. The tensor that was drawn last is scored exactly, from its own
        u, and any other action is first moved just inside the bounds.
        """
        _check_value(value, self.loc.shape)
        edge = 1 - torch.finfo(torch.promote_types(value.dtype, self.loc.dtype)).eps
        pre_tanh = ((value - self._centre) / self._radius).clamp(-edge, edge).atanh()
        if self._latest is not None and value is self._latest[0]:
            # The caller may have changed it in place since.
            pre_tanh = torch.where(value == self.squash(self._latest[1]), self._latest[1], pre_tanh)
        return self.log_prob_pre_tanh(pre_tanh)

    def log_prob_pre_tanh(self, pre_tanh: Tensor) -> Tensor:
        """The exact log-density of `squash(u)`: ln N(u) - ln(1 - tanh(u)^2) - ln((high - low) / 2)."""
        _check_value(pre_tanh, self.loc.shape)
        z, log_scale = (
            (pre_tanh - self.loc) / self.scale,
            (self.scale if self._unit else self.scale * self._radius).log(),
        )
        # ln(1 - tanh(u)^2) = ln 4 + 2 (ln sigmoid(2u) - u).
        varying = log_scale.addcmul(z, z, value=0.5).add(functional.logsigmoid(pre_tanh + pre_tanh) - pre_tanh, alpha=2)
        return -z.shape[-1] * math.log(4 * math.sqrt(2 * math.pi)) - varying.sum(-1)


class TanhDelta(_Squashed):
    """All the probability on `squash(loc)`: a deterministic policy (Lillicrap et al. 2016). Shapes as `TanhNormal`."""

    @property
    def mean(self) -> Tensor:
        """The one action, `squash(loc)`."""
        return self.mode

    def rsample(self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None) -> Tensor:
        """The one action, with shape (*sample_shape, ..., A). Nothing is drawn from `generator`."""
        return self.squash(self.loc.expand(*sample_shape, *self.loc.shape))

    def sample(self, sample_shape: Sequence[int] = (), *, generator: torch.Generator | None = None) -> Tensor:
        """Like `rsample`, without gradients."""
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        """0 for the one action, up to rounding. Any other gets the dtype's lowest finite number, whose exp is 0."""
        _check_value(value, self.loc.shape)
        limits = torch.finfo(self.loc.dtype)
        same = ((value - self.mode).abs() <= 4 * limits.eps * (self._centre.abs() + self._radius)).all(-1)
        return torch.full_like(same, limits.min, dtype=self.loc.dtype).masked_fill(same, 0)


def _per_action(name: str, given: float | Tensor, loc: Tensor) -> Tensor:
    if not isinstance(given, Tensor):
        return loc.new_full((), given)
    if given.ndim and given.shape != loc.shape[-1:] and given.shape != loc.shape:
        raise TillerError(f"{name} must have shape (), (A,) or that of loc, {tuple(loc.shape)}: {tuple(given.shape)}.")
    return given.to(loc)


def _check_value(value: Tensor, shape: torch.Size) -> None:
    # Leading axes are allowed: they hold several samples.
    if value.ndim < len(shape) or value.shape[value.ndim - len(shape) :] != shape:
        raise TillerError(f"The value's shape must end in {tuple(shape)}, got {tuple(value.shape)}.")
