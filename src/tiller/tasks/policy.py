"""The policy of a run with a task: an agent's policy, with the history and the guards around it."""

import dataclasses
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from tiller.core.batches import Decision, Step
from tiller.core.protocols import Policy
from tiller.core.trees import Array, Tree, map_tree
from tiller.tasks.features import Features, plant_specs
from tiller.tasks.guards import HUGE, OK, ActionGuard, Coverage, ReadingGuard, where_ok, with_margin, worst_status
from tiller.tasks.task import MOST_CARRIED, Task, valid_range


class TaskPolicy(nn.Module):
    """Takes measurements, setpoints, disturbances and the positions in force, and gives positions and a status.

    The history starts as copies of the first observation. As in the logs that the policy learned from, the last good
    value stands in for a reading that a guard turns down. After a longer fault, all memory starts again.

    A valid position beyond a bound counts as on it. The last action stands in for a bad one, such as a broken wire
    gives. The first step has no last action, so it takes any position that is no further out than the bounds are wide,
    and otherwise starts from the task's `fallback`, or else from the middle of the bounds.
    It has no tensors to store: a checkpoint holds the agent's policy, the task and the `coverage`.
    """

    def __init__(self, policy: Policy, task: Task, coverage: Coverage | None = None) -> None:
        super().__init__()
        self.policy, self.task, self.features = policy, task, Features(task)
        self.specs = plant_specs(task, [*task.readings, *task.actions])
        self._readings, self._observed = len(task.readings), len(task.observed)
        valid = np.array([valid_range(task, name) for name in (*task.readings, *task.actions)]).T
        with torch.device(next(self.parameters(), torch.zeros(())).device):
            self.reading_guard = ReadingGuard((valid[0], valid[1]), _usual_range(task, coverage))
            self.action_guard = ActionGuard(list(task.actions.values()), torch.float64)

    def initial_state(self, batch: int) -> Tree:
        rest = self.action_guard.rest
        return {
            "history": rest.new_zeros(batch, self.features.steps, self._observed),
            "guarded_steps": rest.new_full((batch,), MOST_CARRIED + 1),
            "easing": rest.new_zeros(batch),
            "has_acted": rest.new_zeros(batch),
            "position": rest.repeat(batch, 1),
            "policy": self.policy.initial_state(batch),
        }

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        guard, count, past = self.action_guard, self._readings, state["history"]
        observation = step.observation.to(past.dtype)
        statuses, given, width = self.reading_guard(observation), observation[:, count:], guard.high - guard.low
        is_near = (given >= guard.low - width) & (given <= guard.high + width)
        believed = (statuses[:, count:] == OK) | (is_near & (state["has_acted"] == 0)[:, None])
        position = torch.where(believed, guard.bounded(given), state["position"])
        readings = torch.where(statuses[:, :count] == OK, observation[:, :count], past[:, -1, :count])
        newest = torch.cat([readings, position], 1)[:, None, : self._observed]
        restart = state["guarded_steps"] > MOST_CARRIED
        history = torch.where(restart[:, None, None], newest, torch.cat([past, newest], 1)[:, 1:])

        seen = dataclasses.replace(step, observation=self.features(history, torch))
        decision = self.policy.act(seen, state["policy"], explore=explore)
        chosen = decision.action.to(past.dtype)
        status = worst_status(statuses, chosen)
        wanted, ok = torch.where(guard.limited, position + chosen, chosen), status == OK
        action, easing = guard(wanted, position, ok, state["easing"])
        guarded_steps = (state["guarded_steps"] + 1).clamp(max=MOST_CARRIED + 1) * ~ok

        def remembered(new: Tensor, old: Tensor, first: Tensor) -> Tensor:
            return old if new is old else where_ok(ok, new, where_ok(guarded_steps <= MOST_CARRIED, old, first))

        reached = {
            "history": history,
            "guarded_steps": guarded_steps,
            "easing": easing,
            "has_acted": torch.ones_like(easing),
            "position": action,
            "policy": map_tree(remembered, decision.state, state["policy"], self.policy.initial_state(past.shape[0])),
        }
        return Decision(action=action, state=reached, extras=decision.extras, status=status)


def with_task(policy: Policy, task: Task | None, coverage: Coverage | None = None) -> Policy:
    return policy if task is None else TaskPolicy(policy, task, coverage).train(cast(nn.Module, policy).training)


def _usual_range(task: Task, coverage: Coverage | None) -> tuple[Array, Array]:
    """A position has none, since holding it would never bring it back."""
    names, anywhere = task.readings, np.full(len(task.actions), np.inf)
    low, high = np.full(len(names), -HUGE), np.full(len(names), HUGE)
    if coverage:
        low, high = (np.array(coverage[""][end][: len(names)]) for end in ("low", "high"))
        for name, tag in task.setpoints.items():
            # A measurement may go wherever it is sent, and may be sent wherever it has been.
            pair = [names.index(name), names.index(tag.of)]
            drawn = [] if tag.column else [tag.low, tag.high]
            low[pair], high[pair] = min([*low[pair], *drawn]), max([*high[pair], *drawn])
        low, high = with_margin(low, high)
    return np.append(low, -anywhere), np.append(high, anywhere)
