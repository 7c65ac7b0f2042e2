"""Comparing a written file with the policy that it came from."""

from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from tiller.core import Box, Discrete, TillerError, spec_leaves
from tiller.core.specs import Leaf
from tiller.exporting.formats import Runner
from tiller.exporting.graph import StepGraph
from tiller.nn import ObservationScaler
from tiller.tasks.policy import TaskPolicy

_STEPS, _TOLERANCE = 64, 1e-4


def require_same(graph: StepGraph, run: Runner) -> None:
    """Play made-up episodes, in batches of one and of three. Both sides start each step from the policy's state."""
    differing = 0
    for batch in (1, 3):
        inputs = {name: row.repeat_interleave(batch, 0) for name, row in graph.example.items()}
        for _ in range(_STEPS):
            inputs |= _random_inputs(graph, batch)
            expected = graph(*inputs.values())
            differing += not all(map(_close, run(inputs), expected))
            inputs |= zip(graph.initial_state, expected[1:], strict=True)
    if differing > 1:  # Rounding may settle a near tie between two choices the other way.
        raise TillerError(
            f"The export differs from the policy in {differing} of {2 * _STEPS} steps, so it was not written."
        )


def _close(found: np.ndarray, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return np.array_equal(found, expected.numpy())
    allowed = _TOLERANCE * expected.abs().clamp(min=1).numpy()
    return found.shape == expected.shape and bool((np.abs(found - expected.numpy()) <= allowed).all())


def _random_inputs(graph: StepGraph, batch: int) -> dict[str, Tensor]:
    """Readings lie where the policy's scaler expects them, since far from there every action is at a bound."""
    scaler = next((each for each in graph.modules() if isinstance(each, ObservationScaler)), None)
    scalers = dict(zip(scaler.paths, scaler.leaves, strict=True)) if scaler else {}
    leaves = zip(graph.example.items(), spec_leaves(graph.specs.observation).items(), strict=False)
    if isinstance(graph.policy, TaskPolicy):
        drawn = {"observation": _draw_for_task(graph.policy, scalers.get(""), batch)}
    else:
        drawn = {name: _draw(leaf, scalers.get(path), batch).to(row.dtype) for (name, row), (path, leaf) in leaves}
    if "reward" in graph.example:
        drawn["reward"] = torch.randn(batch)
    for name in graph.example.keys() & {"action_mask", "observation.action_mask"}:
        row = graph.example[name]
        drawn[name] = (torch.rand(batch, *row.shape[1:]) < 0.7).to(row.dtype)
        sizes = getattr(graph.specs.action, "sizes", [row.shape[-1]])
        for choice in drawn[name].split(list(sizes), -1):
            choice[..., int(torch.randint(choice.shape[-1], ()))] = 1
    return drawn


def _draw_for_task(policy: TaskPolicy, scaler: nn.Module | None, batch: int) -> Tensor:
    """The features start with the readings. These stay near their means, since a plant changes little in one step."""
    count, shape = len(policy.task.readings), (batch, len(policy.low))
    centre, spread = (getattr(scaler, name, torch.ones(count))[:count] for name in ("centre", "spread"))
    positions = policy.low.lerp(policy.high, 0.5 + 0.01 * torch.randn(shape, dtype=torch.float64))
    readings = centre + 0.05 * spread * torch.randn(batch, count, dtype=torch.float64)
    return torch.cat([readings, positions.where(torch.rand(shape) < 0.7, torch.nan)], 1)


def _draw(leaf: Leaf, scaler: nn.Module | None, batch: int) -> Tensor:
    if isinstance(leaf, Discrete):
        return leaf.start + torch.randint(leaf.n, (batch,))
    if not isinstance(leaf, Box):
        return torch.tensor(leaf.starts) + torch.stack([torch.randint(size, (batch,)) for size in leaf.sizes], 1)
    if leaf.is_image:
        return torch.randint(256, (batch, *leaf.shape))
    centre, spread = (cast(Tensor, getattr(scaler, name, usual)) for name, usual in (("centre", 0), ("spread", 1)))
    return centre + spread * torch.randn(batch, *leaf.shape, dtype=torch.float64)
