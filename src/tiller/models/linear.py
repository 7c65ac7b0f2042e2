"""Each member's linear map, by least squares on one-step errors: an ARX model.

Under feedback, actions answer to disturbances that nobody measured. A one-step fit is still unbiased if its memory is
long enough to predict those too (Forssell and Ljung, 1999), so the held-out stretches choose how long it is.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tiller.models.resampling import Resampling
from tiller.models.steps import LoggedSteps, Memories, thinned
from tiller.simulation.dynamics import Dynamics, Structure

_RIDGES, _FILTER_RATIO, _MOST_FILTERS, _FILTER_COST = (1e-8, 1e-5, 1e-3, 3e-2), 3.0, 5, 0.005
_MOST_ROWS, _MOST_PRODUCTS, _ROWS_A_FEATURE, _CHECKED, _EXACT = 100_000, 4e9, 20, 512, 1e-3


class LinearFit(NamedTuple):
    dynamics: Dynamics
    memories: Memories
    whitening: Tensor
    """(features, features): steps along its columns change the predictions about equally."""


def filters_of(count: int) -> tuple[float, ...]:
    return tuple(_FILTER_RATIO**power for power in range(1, count + 1))


def filter_choices(steps: LoggedSteps, history: int) -> list[tuple[float, ...]]:
    """The slowest must soon forget the start of a stretch, before which nothing is known."""
    room = float((steps.age + steps.left).median()) / 5 - history
    return [each for each in map(filters_of, range(_MOST_FILTERS + 1)) if not each or each[-1] <= room]


@torch.no_grad()
def fit_linear(
    steps: LoggedSteps, split: Resampling, structure: Structure, choices: Sequence[tuple[float, ...]], horizon: int
) -> LinearFit:
    """A model with one of the `choices` of filters, whose linear maps and scales are fitted."""
    filters, ridge = choices[0], _RIDGES[0]
    fitted, held_out = (rows[steps.goes_on[rows]] for rows in (split.fitted, split.held_out))
    if len(fitted) and len(held_out) and steps.readings:
        filters, ridge = _choose(steps, split, structure, choices, horizon)
    dynamics = Dynamics(structure := dataclasses.replace(structure, filters=filters))
    memories, whitening = Memories(steps, structure), torch.zeros(structure.features, structure.features)
    ranges = [memories[rows].aminmax(dim=0) for rows in torch.arange(len(steps)).split(10_000)]
    dynamics.low.copy_(torch.stack([each.min for each in ranges]).amin(0))
    dynamics.high.copy_(torch.stack([each.max for each in ranges]).amax(0))
    if not len(fitted) or not steps.readings:
        dynamics.scale.zero_()
        return LinearFit(dynamics, memories, whitening)

    problem = _LeastSquares(memories, fitted)
    unexplained = (problem.changes - problem.inputs @ problem.solve(ridge)).square().mean(0).sqrt()
    # Where the logs cannot tell what an action does, a random prior lets the members differ (Osband et al., 2018).
    prior = (unexplained / (ridge * len(problem.rows)) ** 0.5).minimum(problem.size / structure.depth)
    actions = torch.arange(structure.features + 1) // structure.depth - structure.columns
    of_actions = ((actions < 0) & (actions >= -steps.actions))[:, None]
    for member, weights in enumerate(split.weights(problem.rows)):
        anchor = prior * of_actions * torch.randn(structure.features + 1, steps.readings, dtype=torch.float64)
        dynamics.linear[member], dynamics.offset[member] = problem.unscaled(problem.solve(ridge, weights, anchor))
    checked = thinned(memories.warm(held_out), _MOST_ROWS // 10)
    missed = (dynamics(memories[checked]).change - steps.changes(checked)).square().mean((0, 1)).sqrt().nan_to_num()
    dynamics.scale.copy_(unexplained.maximum(missed.minimum(problem.size)).maximum(_EXACT * problem.size))
    sizes, axes = torch.linalg.eigh(problem.gram[:-1, :-1])
    whitening = (axes / (sizes.clamp(min=0) + max(ridge, 1e-4)).sqrt() @ axes.T / problem.spread[:, None]).float()
    return LinearFit(dynamics, memories, whitening)


def _choose(
    steps: LoggedSteps, split: Resampling, structure: Structure, choices: Sequence[tuple[float, ...]], horizon: int
) -> tuple[tuple[float, ...], float]:
    """The filters and the ridge whose open-loop predictions of the held-out stretches are best."""
    widest = dataclasses.replace(structure, filters=choices[-1], members=len(_RIDGES), hidden=(1,), has_reward=False)
    trial, memories = Dynamics(widest), Memories(steps, widest)
    problem = _LeastSquares(memories, split.fitted[steps.goes_on[split.fitted]])
    starts = thinned(memories.warm(split.held_out[steps.goes_on[split.held_out]]), _CHECKED)
    horizon = min(horizon, int(split.reach[starts].max()))
    rows, known = steps.rows[steps.following(starts, horizon)], torch.arange(horizon) < split.reach[starts][:, None]
    scores: dict[tuple[tuple[float, ...], float], float] = {}
    for filters in choices:
        used = torch.arange(widest.depth).repeat(widest.columns) < widest.history + len(filters)
        for member, ridge in enumerate(_RIDGES):
            trial.linear[member], trial.offset[member] = problem.unscaled(problem.solve(ridge, used=used))
        errors = trial.open_loop(memories[starts], rows[:, 1:-1]) - rows[:, 1:, : steps.readings]
        squares = errors.square().where(known[..., None], 0).sum(1) / known.sum(0)[:, None]
        logs = (squares + (_EXACT * problem.size) ** 2 + 1e-20).log().mean((1, 2)).nan_to_num(torch.inf) / 2
        scores |= {
            (filters, at): float(log) + _FILTER_COST * len(filters) for at, log in zip(_RIDGES, logs, strict=True)
        }
    return min(scores, key=scores.__getitem__)


class _LeastSquares:
    """The changes that follow `rows`, against their standardised memories and a constant."""

    def __init__(self, memories: Memories, rows: Tensor) -> None:
        count = memories[rows[:1]].numel()
        most = min(max(int(_MOST_PRODUCTS / count**2), _ROWS_A_FEATURE * count), _MOST_ROWS)
        self.rows = thinned(memories.warm(rows), most)
        features, self.changes = memories[self.rows].flatten(1).double(), memories.steps.changes(self.rows).double()
        self.centre, spread = features.mean(0), features.std(0, correction=0)
        self.spread, self.size = spread.where(spread > 1e-6, 1), self.changes.square().mean(0).sqrt()
        self.inputs = torch.cat([(features - self.centre) / self.spread, features.new_ones(len(features), 1)], 1)
        self.gram, self._moments = (self.inputs.T @ each / len(features) for each in (self.inputs, self.changes))

    def solve(
        self, ridge: float, weights: Tensor | None = None, anchor: Tensor | float = 0.0, used: Tensor | None = None
    ) -> Tensor:
        """Coefficients that a `ridge` pulls towards `anchor`. Those of features that are not `used` are 0."""
        gram, moments = self.gram, self._moments
        if weights is not None:
            weighted = self.inputs.T * (weights / len(weights))
            gram, moments = weighted @ self.inputs, weighted @ self.changes
        if used is not None:
            used = torch.cat([used, used.new_ones(1)])
            gram, moments = gram * used * used[:, None], moments * used[:, None]
        return torch.linalg.solve(gram + ridge * torch.eye(len(gram)), moments + ridge * anchor)

    def unscaled(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The map from a memory as it is, and the offset."""
        linear = coefficients[:-1] / self.spread[:, None]
        return linear, coefficients[-1] - self.centre @ linear
