"""How often the guards would have fired, and where the policy would have acted otherwise."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from tiller.core.trees import Array
from tiller.shadowing.replay import Replay
from tiller.shadowing.results import ActionDifference, GuardCounts, Moment
from tiller.tasks.guards import BAD_READING, OK, OUTSIDE_LOGS
from tiller.tasks.policy import TaskPolicy

_MOMENTS, _APART, _NEARLY = 5, 50, 0.999


def guard_counts(statuses: Array) -> GuardCounts:
    outside, bad = (int((statuses == each).sum()) for each in (OUTSIDE_LOGS, BAD_READING))
    return GuardCounts(outside_logs=outside, bad_reading=bad)


def counts_by_reading(policy: TaskPolicy, played: Replay) -> dict[str, GuardCounts]:
    statuses = policy.reading_guard(torch.from_numpy(played.observations[played.statuses > OK])).numpy()
    columns = zip((*policy.task.readings, *policy.task.actions), statuses.T, strict=True)
    return {name: guard_counts(column) for name, column in columns if column.any()}


def action_differences(policy: TaskPolicy, played: Replay) -> Iterator[tuple[str, ActionDifference]]:
    if not (rows := _compared(played)).any():
        return
    for at, (name, tag) in enumerate(policy.task.actions.items()):
        position = played.observations[rows, len(policy.task.readings) + at]
        own, logged = played.actions[rows, at], played.logged[rows, at]
        at_bound = np.abs(2 * own - tag.low - tag.high) >= _NEARLY * (tag.high - tag.low)
        difference = ActionDifference(
            mean_difference=float(np.abs(own - logged).mean()),
            largest_difference=float(np.abs(own - logged).max()),
            opposed=float(((own - position) * (logged - position) < 0).mean()),
            logged_move=float(np.abs(logged - position).mean()),
            policy_move=float(np.abs(own - position).mean()),
            at_limit=float((at_bound | (np.abs(own - position) >= _NEARLY * (tag.max_move or np.inf))).mean()),
        )
        yield name, difference


def distances(policy: TaskPolicy, played: Replay) -> Array:
    """(rows, actions): between the policy's action and the logged one, as a share of the action's range."""
    widths = [tag.high - tag.low for tag in policy.task.actions.values()]
    return np.where(_compared(played)[:, None], np.abs(played.actions - played.logged) / widths, 0)


def largest_differences(policy: TaskPolicy, played: Replay, label: Callable[[int], str]) -> Iterator[Moment]:
    """The largest first, and no two from one event."""
    remaining = distances(policy, played)
    for _ in range(_MOMENTS):
        row, at = divmod(int(remaining.argmax()), remaining.shape[1])
        if not remaining[row, at]:
            return
        remaining[max(row - _APART, 0) : row + _APART] = 0
        yield Moment(
            time=label(row),
            action=list(policy.task.actions)[at],
            position=float(played.observations[row, len(policy.task.readings) + at]),
            logged=float(played.logged[row, at]),
            policy=float(played.actions[row, at]),
        )


def _compared(played: Replay) -> Array:
    return (played.statuses == OK) & ~np.isnan(played.logged).any(1)
