"""Random discrete choices, and how random they should be."""

import math

import torch
from torch import Tensor

from tiller.core.errors import TillerError
from tiller.core.specs import Discrete, Spec, spec_leaves
from tiller.ops._checks import check_floating, check_fraction, check_positive, check_same_shape
from tiller.ops.masking import best_index, best_one_hot


def epsilon_greedy(
    values: Tensor, epsilon: float | Tensor, mask: Tensor | None = None, *, generator: torch.Generator | None = None
) -> Tensor:
    """Per row, a uniformly drawn legal index with probability `epsilon`, else `best_index` (Mnih et al. 2015).

    `values` and `mask` are (..., N) and the result is (...). `epsilon` is a number, a scalar tensor or one value a
    row. To anneal it, pass the current value of a schedule such as `tiller.optim.linear_decay`.
    """
    batch = values.shape[:-1]
    if not isinstance(epsilon, Tensor):
        check_fraction(epsilon=epsilon)
    elif epsilon.ndim and epsilon.shape != batch:
        raise TillerError(f"epsilon must be a scalar or have shape {tuple(batch)}, got {tuple(epsilon.shape)}.")
    best = best_index(values, mask)
    explore = torch.empty_like(best, dtype=torch.bool).bernoulli_(epsilon, generator=generator)
    if mask is None:
        drawn = torch.randint_like(best, values.shape[-1], generator=generator)
    else:
        drawn = best_index(_uniform(values, generator), mask)
    return torch.where(explore, drawn, best)


def gumbel_noise(like: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
    """Finite standard Gumbel draws, -ln(-ln u) for uniform u, with the shape, dtype and device of `like`.

    The argmax of logits plus this noise is a sample from their softmax (Maddison et al. 2014).
    """
    check_floating(like=like)
    uniform = _uniform(like, generator)
    return uniform.clamp_(min=torch.finfo(uniform.dtype).tiny).log_().neg_().log_().neg_().to(like.dtype)


def gumbel_softmax(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    hard: bool = False,
    noise: bool = True,
    generator: torch.Generator | None = None,
) -> Tensor:
    """softmax((logits + Gumbel noise) / temperature) over the last axis, (..., N) to (..., N) (Jang et al. 2017).

    With `hard`, the result is the one-hot of the largest entry, and its gradient is that of the soft result.
    """
    check_positive(temperature=temperature)
    scores = logits + gumbel_noise(logits, generator=generator) if noise else logits
    soft = (scores / temperature).softmax(-1)
    return _straight_through(scores, soft) if hard else soft


def straight_through_categorical(
    logits: Tensor,
    classes: int,
    *,
    sample: bool = True,
    uniform_mix: float = 0.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """One-hots for S categoricals of C `classes`: (..., S * C) to (..., S, C) (Hafner et al. 2021).

    Each is a sample, or the mode, of p = (1 - uniform_mix) softmax(logits) + uniform_mix / C, and has p's gradient.
    """
    check_positive(classes=classes)
    check_fraction(uniform_mix=uniform_mix)
    if logits.ndim == 0 or logits.shape[-1] % classes:
        raise TillerError(f"The last axis of logits must be a multiple of {classes}, got shape {tuple(logits.shape)}.")
    logits = logits.unflatten(-1, (logits.shape[-1] // classes, classes))
    probs = (1 - uniform_mix) * logits.softmax(-1) + uniform_mix / classes
    if not sample:
        return _straight_through(logits, probs)
    scores = probs.detach().to(torch.promote_types(probs.dtype, torch.float32)).log()
    return _straight_through(scores + gumbel_noise(scores, generator=generator), probs)


def ornstein_uhlenbeck_step(state: Tensor, normals: Tensor, *, theta: float, sigma: float, mu: float = 0.0) -> Tensor:
    """x + theta (mu - x) + sigma z, for standard normal z of the shape of x (Lillicrap et al. 2016).

    With theta = 1 and mu = 0 this is independent Gaussian noise.
    """
    check_same_shape(state=state, normals=normals)
    return state + (theta * (mu - state) + sigma * normals)


def target_entropy(action: Spec, *, portion: float = 0.2, floor: float = 0.3) -> float:
    """The entropy, in nats, that a tuned temperature aims for, summed over the leaves of an action spec.

    A box gives minus its size (Haarnoja et al. 2018). A choice among N gives max(ln(N portion), floor), at most ln N:
    the entropy of spreading evenly over that portion of the actions.
    """
    check_positive(portion=portion)
    check_fraction(portion=portion)
    total = 0.0
    for leaf in spec_leaves(action).values():
        if isinstance(leaf, Discrete):
            total += min(max(math.log(leaf.n * portion), floor), math.log(leaf.n))
        else:
            total -= math.prod(leaf.shape)
    return total


def _uniform(like: Tensor, generator: torch.Generator | None) -> Tensor:
    # Half precision has too few uniform values to reach the tails.
    dtype = torch.promote_types(like.dtype, torch.float32)
    # torch.rand, given the generator argument, fails to compile once the batch size varies.
    return like.new_empty(like.shape, dtype=dtype).uniform_(generator=generator)


def _straight_through(scores: Tensor, probs: Tensor) -> Tensor:
    # The bracket is exactly 0, so the values stay exactly 0 and 1.
    return best_one_hot(scores.detach()).to(probs.dtype) + (probs - probs.detach())
