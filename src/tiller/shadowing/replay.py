"""Gives a policy the rows of a log as a controller would have met them, faults included."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tiller.core import Step, execution_mode
from tiller.core.trees import Array
from tiller.data.plant.read import PlantLog
from tiller.data.plant.stretches import ages_of
from tiller.tasks.guards import MOST_EASING, where_ok
from tiller.tasks.policy import TaskPolicy

_LANES, _LEAD_IN = 256, 200


class Replay(NamedTuple):
    """Each array has an entry for each row of the log, which is NaN or -1 where the policy was not asked."""

    observations: Array
    logged: Array
    actions: Array
    statuses: Array


def replay(policy: TaskPolicy, log: PlantLog) -> Replay:
    """The policy is off in the rows that `keep` leaves out, and starts afresh after those and after each gap."""
    task, grid = policy.task, log.rows.grid
    columns = {name: grid.values[name].copy() for name in (*task.readings, *task.actions)}
    for name, column in columns.items():
        column[grid.bad_rows.get(name, [])] = np.nan
    logged = np.stack([columns[name] for name in task.actions], 1)
    observations = np.column_stack([*(columns[name] for name in task.readings), np.roll(logged, 1, 0)])
    keep = task.expressions.get("keep")
    ages = ages_of(log.rows.choose(keep) != 0 if keep else np.ones(len(logged), bool), grid.start)
    rows = np.flatnonzero(ages > 0)  # The first row of a stretch only gives the position in force.
    observations[ages <= 0] = np.nan
    actions, statuses = np.full(logged.shape, np.nan), np.full(len(logged), -1)
    actions[rows], statuses[rows] = _act(policy, observations[rows], ages[rows] == 1)
    return Replay(observations, logged, actions, statuses)


def _act(policy: TaskPolicy, observations: Array, starts: Array) -> tuple[Array, Array]:
    """A long log is cut into lanes that run as one batch. Each begins early, so that its memory is filled."""
    lead_in = policy.features.steps + MOST_EASING + _LEAD_IN
    length = max(-(-len(starts) // _LANES), lead_in)
    rows = np.arange(0, len(starts), length)[:, None] + np.arange(-lead_in * (len(starts) > length), length)
    state = first = policy.initial_state(len(rows))
    actions, statuses = list[Any](), list[Any]()
    with torch.inference_mode(), execution_mode("eval"):
        for now in rows.clip(0, len(starts) - 1).T:
            step = Step(observation=torch.from_numpy(observations[now]), reward=torch.zeros(len(now)))
            decision = policy.act(step, where_ok(torch.from_numpy(~starts[now]), state, first))
            state = decision.state
            actions.append(decision.action)
            statuses.append(decision.status)
    actions_taken, found = (torch.stack(each[-length:], 1).flatten(0, 1)[: len(starts)] for each in (actions, statuses))
    return actions_taken.numpy(), found.numpy()
