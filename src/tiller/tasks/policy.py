"""The policy of a run with a task: an agent's policy, with the history and the move limits around it."""

import dataclasses
from typing import Any, cast

import torch
from torch import Tensor, nn

from tiller.core.batches import Decision, Step
from tiller.core.protocols import Policy
from tiller.core.trees import Tree
from tiller.tasks.features import Features, plant_specs
from tiller.tasks.task import Task

_INSIDE = 1 - 1e-7  # A full move stays within its limit even after the new position is rounded.


class TaskPolicy(nn.Module):
    """Takes measurements, setpoints, disturbances and the positions in force, and gives positions.

    A position that is NaN is unknown, and the policy's own last action stands in. Before its first action, that is the
    task's `fallback`, or else the middle of the bounds. The history starts as copies of the first observation.
    It has no tensors to store: a checkpoint holds the agent's policy and the task.
    """

    def __init__(self, policy: Policy, task: Task) -> None:
        super().__init__()
        self.policy, self.task, self._features = policy, task, Features(task)
        self.specs = plant_specs(task, [*task.readings, *task.actions])
        self._readings, self._observed = len(task.readings), len(task.observed)
        tags, device = task.actions.values(), next(self.parameters(), torch.zeros(())).device

        def constant(values: list[Any], dtype: torch.dtype = torch.float64) -> Tensor:
            return nn.Buffer(torch.tensor(values, dtype=dtype, device=device), persistent=False)

        self.low, self.high = constant([tag.low for tag in tags]), constant([tag.high for tag in tags])
        self.limited = constant([tag.max_move is not None for tag in tags], torch.bool)
        self.max_move = constant([_INSIDE * (tag.max_move or 0) for tag in tags])
        self.rest = constant([(tag.low + tag.high) / 2 if tag.fallback is None else tag.fallback for tag in tags])

    def initial_state(self, batch: int) -> Tree:
        return {
            "history": self.low.new_zeros(batch, self._features.steps, self._observed),
            "started": self.limited.new_zeros(batch),
            "position": self.rest.repeat(batch, 1),
            "policy": self.policy.initial_state(batch),
        }

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        observation = step.observation.double()
        readings, given = observation[:, : self._readings], observation[:, self._readings :]
        position = torch.where(given.isnan(), state["position"], given)
        newest = torch.cat([readings, position], 1)[:, None, : self._observed]
        history = torch.where(state["started"][:, None, None], torch.cat([state["history"], newest], 1)[:, 1:], newest)
        seen = dataclasses.replace(step, observation=self._features(history, torch))
        decision = self.policy.act(seen, state["policy"], explore=explore)
        chosen = decision.action.double()
        wanted = torch.where(self.limited, position + chosen, chosen).maximum(self.low).minimum(self.high)
        # The move limit comes last, so that a position outside the bounds is brought back without a bump.
        moved = wanted.maximum(position - self.max_move).minimum(position + self.max_move)
        action = torch.where(self.limited, moved, wanted)
        reached = {"history": history, "started": torch.ones_like(state["started"]), "position": action}
        return Decision(action=action, state=reached | {"policy": decision.state}, extras=decision.extras)


def with_task(policy: Policy, task: Task | None) -> Policy:
    return policy if task is None else TaskPolicy(policy, task).train(cast(nn.Module, policy).training)
