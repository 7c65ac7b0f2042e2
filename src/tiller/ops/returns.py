"""Returns and advantages. Time is the last axis, and every tensor argument has the same shape, (..., T).

The flags at t describe the outcome of step t, and termination wins when both are set. `next_values[t]` is the value of
the true successor of step t: at the end of an episode, that of its final observation and not of the one after the
reset. Nothing crosses the end of an episode, not even a NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from tiller.core.errors import TillerError
from tiller.ops._checks import check_floating, check_fraction, check_positive, check_same_shape

# Up to this many steps, as in an imagined rollout, going back one step at a time is quicker than halving.
_STEPWISE_LENGTH = 16


class NStepRewards(NamedTuple):
    """For the window from each step: its discounted rewards, its length, and the weight of the value after it."""

    rewards: Tensor
    steps: Tensor
    discounts: Tensor


class NStepReturns(NamedTuple):
    """For the window from each step: its bootstrapped return, its length, and the weight the bootstrap had."""

    returns: Tensor
    steps: Tensor
    discounts: Tensor


class Advantages(NamedTuple):
    """Advantages, not normalised, and the value targets that go with them: advantages + values."""

    advantages: Tensor
    targets: Tensor


def returns_to_go(
    rewards: Tensor, done: Tensor, *, gamma: float = 1.0, scale: float = 1.0, shift: float = 0.0
) -> Tensor:
    """R[t] = scale (r[t] + shift) + gamma (1 - done[t]) R[t+1], with no bootstrap (Chen et al. 2021).

    All shapes are (..., T). The sum includes the current reward and stops at `done` or where the data ends.
    """
    _check_steps(rewards, done=done)
    check_fraction(gamma=gamma)
    return _discounted_sum(scale * (rewards + shift), gamma * done.logical_not().to(rewards.dtype))


def lambda_return(rewards: Tensor, next_values: Tensor, continues: Tensor, *, lam: float) -> Tensor:
    """G[t] = r[t] + c[t] ((1 - lam) v[t] + lam G[t+1]), with G[T] = v[T-1] (Sutton and Barto 2018, chapter 12).

    All shapes are (..., T). `continues` includes the discount: c is gamma times the chance that the step did not
    terminate, as a world model predicts it. For real steps, which can be truncated, use the targets of `gae`.
    A c of exactly 0 is a cut, and no gradient passes through it.
    """
    _check_steps(rewards, next_values=next_values, continues=continues)
    check_fraction(lam=lam)
    bootstrap = torch.cat([(1 - lam) * next_values[..., :-1], next_values[..., -1:]], -1)
    return _discounted_sum(_add_discounted(rewards, continues, bootstrap), lam * continues.to(rewards.dtype))


def gae(
    rewards: Tensor,
    values: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    *,
    gamma: float,
    lam: float,
) -> Advantages:
    """Generalised advantage estimates (Schulman et al. 2016). All shapes are (..., T).

    A[t] = delta[t] + gamma lam A[t+1], cut at either flag, where
    delta[t] = r[t] + gamma (1 - terminated[t]) next_values[t] - values[t]. So a truncated step bootstraps.
    """
    _check_steps(rewards, values=values, next_values=next_values, terminated=terminated, truncated=truncated)
    check_fraction(gamma=gamma, lam=lam)
    deltas = torch.add(rewards - values, torch.where(terminated.bool(), 0, next_values), alpha=gamma)
    goes_on = terminated.logical_or(truncated).logical_not()
    advantages = _discounted_sum(deltas, gamma * lam * goes_on.to(deltas.dtype))
    return Advantages(advantages, advantages + values)


def n_step_rewards(rewards: Tensor, terminated: Tensor, truncated: Tensor, *, n: int, gamma: float) -> NStepRewards:
    """The part of an n-step return that needs no value function. All shapes are (..., T).

    The window from t has steps[t] <= n steps, and stops at either flag or where the data ends. Its reward is
    sum_k gamma^k r[t+k], and its discount is gamma^steps[t], or 0 if its last step terminated.
    """
    _check_steps(rewards, terminated=terminated, truncated=truncated)
    check_fraction(gamma=gamma)
    check_positive(n=n)
    goes_on = terminated.logical_or(truncated).logical_not()
    totals, steps = rewards.clone(), torch.ones_like(rewards, dtype=torch.int64)
    reaches = torch.ones_like(goes_on)
    for k in range(1, min(n, rewards.shape[-1])):
        reaches = reaches[..., :-1] & goes_on[..., k - 1 : -1]
        totals[..., :-k] += gamma**k * torch.where(reaches, rewards[..., k:], 0)
        steps[..., :-k] += reaches
    discounts = (gamma ** steps.to(rewards.dtype)).masked_fill(_at_last_step(terminated.bool(), steps), 0)
    return NStepRewards(totals, steps, discounts)


def n_step_return(
    rewards: Tensor, next_values: Tensor, terminated: Tensor, truncated: Tensor, *, n: int, gamma: float
) -> NStepReturns:
    """G[t] = sum_k gamma^k r[t+k] + discounts[t] next_values[t + steps[t] - 1] (Sutton and Barto 2018, chapter 7).

    All shapes are (..., T). The windows are those of `n_step_rewards`.
    """
    check_same_shape(rewards=rewards, next_values=next_values)
    totals, steps, discounts = n_step_rewards(rewards, terminated, truncated, n=n, gamma=gamma)
    return NStepReturns(_add_discounted(totals, discounts, _at_last_step(next_values, steps)), steps, discounts)


def _check_steps(rewards: Tensor, **others: Tensor) -> None:
    check_same_shape(rewards=rewards, **others)
    check_floating(rewards=rewards)
    if rewards.ndim == 0:
        raise TillerError("rewards needs a last axis for time, got a scalar.")


def _at_last_step(values: Tensor, steps: Tensor) -> Tensor:
    return values.gather(-1, steps + torch.arange(-1, steps.shape[-1] - 1, device=steps.device))


def _add_discounted(now: Tensor, discounts: Tensor, later: Tensor) -> Tensor:
    # Multiplying alone would not do: 0 * NaN is NaN.
    return torch.addcmul(now, discounts, torch.where(discounts.bool(), later, 0))


def _discounted_sum(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve x[t] = terms[t] + discounts[t] x[t+1] with x[T] = 0, in log T rounds and O(T) work."""
    length = terms.shape[-1]
    if length <= 1:
        return terms
    if length <= _STEPWISE_LENGTH:
        sums = [terms[..., -1]]
        steps = zip(terms.unbind(-1), discounts.unbind(-1), discounts.bool().unbind(-1), strict=True)
        for term, discount, goes_on in list(steps)[-2::-1]:
            sums.append(torch.where(goes_on, torch.addcmul(term, discount, sums[-1]), term))
        return torch.stack(sums[::-1], -1)
    if length % 2:
        terms, discounts = pad(terms, (0, 1)), pad(discounts, (0, 1))
    even, odd = terms[..., 0::2], terms[..., 1::2]
    even_discounts, odd_discounts = discounts[..., 0::2], discounts[..., 1::2]
    # Merging each pair of steps leaves the same problem at half the length.
    even = _discounted_sum(_add_discounted(even, even_discounts, odd), even_discounts * odd_discounts)
    odd = _add_discounted(odd, odd_discounts, pad(even[..., 1:], (0, 1)))
    return torch.stack([even, odd], -1).flatten(-2)[..., :length]
