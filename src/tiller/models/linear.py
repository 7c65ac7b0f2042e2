"""Each member's linear map, by least squares on one-step errors: an ARX model.

Under feedback, actions answer to disturbances that nobody measured. A one-step fit is still unbiased if its memory is
long enough to predict those too (Forssell and Ljung, 1999). So the memory is chosen by cross-validation, on many-step
error.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tiller.models.resampling import Resampling
from tiller.models.steps import VITAL, LoggedSteps, Memories, thinned
from tiller.simulation.dynamics import Dynamics, Structure

_RIDGES, _FILTER_RATIO, _MOST_FILTERS, _FOLDS = (1e-8, 1e-5, 1e-3, 3e-2), 3.0, 5, 4
_FILTER_COST, _OTHER_HISTORY_COST = 0.005, 0.03  # The share of the error that a choice must save.
_MOST_ROWS, _MOST_PRODUCTS, _ROWS_A_FEATURE, _CHECKED_VALUES, _EXACT = 100_000, 4e9, 20, 20_000, 1e-3


class _Choice(NamedTuple):
    history: int
    filters: tuple[float, ...]
    ridge: float


@torch.no_grad()
def fit_linear(
    steps: LoggedSteps,
    split: Resampling,
    structure: Structure,
    histories: Sequence[int],
    filters: int | None,
    horizon: int,
) -> tuple[Dynamics, Memories, float]:
    """A model whose linear maps and scales are fitted, and their ridge. Of the `histories`, the first is preferred."""
    fitted, held_out = (rows[steps.goes_on[rows]] for rows in (split.fitted, split.held_out))
    choice, has_work = _Choice(histories[0], _filters(filters or 0), _RIDGES[0]), len(fitted) and steps.readings
    if has_work:
        scores = dict(_cross_validate(steps, split, structure, histories, filters, horizon))
        choice = min(scores, key=scores.__getitem__)
    dynamics = Dynamics(structure := dataclasses.replace(structure, history=choice.history, filters=choice.filters))
    memories = Memories(steps, structure)
    ranges = [memories[rows].aminmax(dim=0) for rows in torch.arange(len(steps)).split(10_000)]
    dynamics.low.copy_(torch.stack([each.min for each in ranges]).amin(0))
    dynamics.high.copy_(torch.stack([each.max for each in ranges]).amax(0))
    if not has_work:
        dynamics.scale.zero_()
        return dynamics, memories, choice.ridge

    problem, ridge = _LeastSquares(memories, fitted), choice.ridge
    unexplained = (problem.changes - problem.inputs @ _solve(*problem.products(), ridge)).square().mean(0).sqrt()
    # Where the logs cannot tell what an action does, a random prior lets the members differ (Osband et al., 2018).
    prior = (unexplained / (ridge * len(problem.rows)) ** 0.5).minimum(problem.size / structure.depth)
    columns = torch.arange(structure.features + 1) // structure.depth - structure.columns
    of_actions = ((columns < 0) & (columns >= -steps.actions))[:, None]
    for member, weights in enumerate(split.weights(problem.rows)):
        anchor = prior * of_actions * torch.randn(structure.features + 1, steps.readings, dtype=torch.float64)
        gram, moments = problem.products(weights)
        dynamics.linear[member], dynamics.offset[member] = problem.unscaled(
            _solve(gram, moments + ridge * anchor, ridge)
        )
    checked = thinned(memories.warm(held_out), _MOST_ROWS // 10)
    missed = (dynamics(memories[checked]).change - steps.changes(checked)).square().mean((0, 1)).sqrt().nan_to_num()
    dynamics.scale.copy_(unexplained.maximum(missed.minimum(problem.size)).maximum(_EXACT * problem.size))
    return dynamics, memories, choice.ridge


@torch.no_grad()
def refit_linear(dynamics: Dynamics, memories: Memories, split: Resampling, ridge: float) -> None:
    """Fit the linear maps again, to what the networks leave of each step.

    Later actions betray later disturbances, and a many-step fit learns to read them, which bends its gains. This takes
    that out, and keeps the curvature that the networks found.
    """
    problem = _LeastSquares(memories, split.fitted[memories.steps.goes_on[split.fitted]])
    left = problem.changes - torch.cat([dynamics(memories[rows]).change for rows in problem.rows.split(10_000)], 1)
    for member, weights in enumerate(split.weights(problem.rows)):
        problem.changes = left[member]
        linear, offset = problem.unscaled(_solve(*problem.products(weights), ridge))
        dynamics.linear[member] += linear
        dynamics.offset[member] += offset


def _filters(count: int) -> tuple[float, ...]:
    return tuple(_FILTER_RATIO**power for power in range(1, count + 1))


def _cross_validate(
    steps: LoggedSteps,
    split: Resampling,
    structure: Structure,
    histories: Sequence[int],
    filters: int | None,
    horizon: int,
) -> Iterator[tuple[_Choice, float]]:
    """The mean log of each choice's open-loop errors, on blocks that were left out of its fit, plus its cost."""
    # A memory must soon forget the start of a stretch, before which nothing is known.
    room, fitted = float((steps.age + steps.left).median()) / 5, split.fitted[steps.goes_on[split.fitted]]
    histories = [histories[0], *(each for each in histories[1:] if each <= max(room, histories[0]))]
    usable = Memories(steps, dataclasses.replace(structure, history=max(histories))).warm(fitted)
    count = max(_CHECKED_VALUES // (steps.rows.shape[1] * (histories[0] + _MOST_FILTERS)), 32)
    count = min(count, len(usable) // (2 * _FOLDS) + 1)
    groups = [rows if len(rows := usable[split.block[usable] % _FOLDS == fold]) else usable for fold in range(_FOLDS)]
    starts = torch.stack([each[torch.arange(count) * len(each) // count] for each in groups])
    reach = split.reach_in_block[starts]
    horizon = min(horizon, int(reach.max()))
    known, starts = torch.arange(horizon) < reach[..., None], starts.repeat(len(_RIDGES), 1)
    rows = steps.rows[steps.following(starts, horizon)]
    for history in histories:
        choices = [
            each for each in map(_filters, range(_MOST_FILTERS + 1)) if not each or 1 < history <= room - each[-1]
        ]
        choices = choices if filters is None else [_filters(filters)]
        changes = {"history": history, "filters": choices[-1], "members": len(starts), "hidden": (1,), "symbols": ()}
        trial = Dynamics(widest := dataclasses.replace(structure, **changes, has_reward=False, has_ending=False))  # type: ignore[arg-type]
        memories = Memories(steps, widest)
        problem, first = _LeastSquares(memories, fitted), memories[starts]
        parts = [problem.products(only=split.block[problem.rows] % _FOLDS == fold) for fold in range(_FOLDS)]
        gram, moments = (torch.stack(each).sum(0) - torch.stack(each) for each in zip(*parts, strict=True))
        for chosen in choices:
            used = torch.arange(widest.features + 1) % widest.depth < history + len(chosen)
            solved = torch.cat([_solve(gram * used * used[:, None], moments * used[:, None], each) for each in _RIDGES])
            trial.linear[:], trial.offset[:, 0] = problem.unscaled(solved)
            errors = trial.open_loop(first, rows[..., 1:-1, :]) - rows[..., 1:, : steps.readings]
            # Absolute errors, since a few start-ups would rule the squares.
            sums = errors.unflatten(0, (-1, _FOLDS)).abs().where(known[..., None], 0).sum((1, 2))
            sizes = sums / known.sum((0, 1))[:, None] + _EXACT * problem.size + 1e-12
            cost = _FILTER_COST * len(chosen) + _OTHER_HISTORY_COST * (history != histories[0])
            for ridge, log in zip(_RIDGES, sizes.log().mean((1, 2)).nan_to_num(torch.inf).tolist(), strict=True):
                yield _Choice(history, chosen, ridge), log + cost


class _LeastSquares:
    """The changes that follow `rows`, against their standardised memories and a constant."""

    def __init__(self, memories: Memories, rows: Tensor) -> None:
        count = memories[rows[:1]].numel()
        most = min(max(int(_MOST_PRODUCTS / count**2), _ROWS_A_FEATURE * count), _MOST_ROWS)
        # Where a step test begins at once, the opening row is all that shows the plant at rest.
        steps = memories.steps
        resting = ((steps.move_shares() > VITAL).any(1) & (steps.age == 1)).roll(-1) & ~steps.is_step
        self.rows = torch.cat([resting.nonzero()[:, 0], thinned(memories.warm(rows), most)])
        features, self.changes = memories[self.rows].flatten(1).double(), memories.steps.changes(self.rows).double()
        self.centre, spread = features.mean(0), features.std(0, correction=0)
        self.spread, self.size = spread.where(spread > 1e-6, 1), self.changes.square().mean(0).sqrt()
        self.inputs = torch.cat([(features - self.centre) / self.spread, features.new_ones(len(features), 1)], 1)

    def products(self, weights: Tensor | float = 1.0, only: Tensor | slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The two sides of the normal equations."""
        weighted = self.inputs[only].T * (weights / len(self.rows))
        return weighted @ self.inputs[only], weighted @ self.changes[only]

    def unscaled(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """The map from a memory as it is, and the offset."""
        linear = coefficients[..., :-1, :] / self.spread[:, None]
        return linear, coefficients[..., -1, :] - self.centre @ linear


def _solve(gram: Tensor, moments: Tensor, ridge: float) -> Tensor:
    return torch.linalg.solve(gram + ridge * torch.eye(gram.shape[-1]), moments)
