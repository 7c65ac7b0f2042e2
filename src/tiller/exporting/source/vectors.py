"""Test vectors: made-up readings, one step after another, and what the policy does with them."""

from typing import NamedTuple

import numpy as np
import torch

from tiller.core import Box
from tiller.core.trees import Array
from tiller.exporting.checking import made_up_steps
from tiller.exporting.graph import StepGraph
from tiller.exporting.source.signals import numeric_labels

_STEPS, _TOLERANCE = 128, 1e-3


class Vectors(NamedTuple):
    readings: Array
    actions: Array
    statuses: Array
    tolerance: Array
    """For each action."""


def make_vectors(graph: StepGraph) -> Vectors:
    """The policy is given the same float32 readings as the program, and computes as it always does."""
    inputs, rows, actions, statuses = dict(graph.example), [], [], []
    for drawn in made_up_steps(graph, 1, _STEPS):
        drawn.pop("reward", None)
        action, *state, status = graph(*(inputs | drawn).values())
        inputs |= zip(graph.initial_state, state, strict=True)
        rows.append(torch.cat([drawn[name].flatten().float() for name in graph.example if name in drawn]))
        if graph.numeric_labels is not None and not numeric_labels(graph):
            action = (graph.numeric_labels == action).nonzero()
        actions.append(action.flatten().float())
        statuses.append(status[0])
    readings, actions_taken, found = (torch.stack(each).numpy() for each in (rows, actions, statuses))
    tolerance = np.zeros(actions_taken.shape[1])
    if isinstance(graph.specs.action, Box):
        guard = graph.policy.action_guard  # type: ignore[attr-defined]
        largest = guard.high.maximum(-guard.low).float().numpy()
        tolerance = _TOLERANCE * guard.max_move.minimum(guard.high - guard.low).numpy() + 4 * np.spacing(largest)
    return Vectors(readings, actions_taken, found, tolerance.astype(np.float32))
