"""Comparing a written file with the policy that it came from."""

from collections.abc import Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from tiller.core import Box, Discrete, TillerError, spec_leaves
from tiller.core.specs import Leaf
from tiller.exporting.formats import Runner
from tiller.exporting.graph import StepGraph, as_float32
from tiller.nn import ObservationScaler
from tiller.tasks.guarded_policy import GuardedPolicy
from tiller.tasks.guards import HUGE
from tiller.tasks.policy import TaskPolicy

_STEPS, _TOLERANCE = 64, 1e-4
_FAULTS = {9: torch.nan, 17: 1e30, 18: -torch.inf, 26: torch.inf, **dict.fromkeys(range(40, 45), torch.nan), 45: -1e30}
"""By the step within each 64: faults that are carried over, and one that is too long for that."""


def require_same(graph: StepGraph, run: Runner, *, float32: bool = False) -> None:
    """Play made-up episodes, in batches of one and of three. Both sides start each step from the policy's state."""
    differing = 0
    for batch in (1, 3):
        inputs = {name: row.repeat_interleave(batch, 0) for name, row in graph.example.items()}
        for drawn in made_up_steps(graph, batch, _STEPS):
            inputs |= drawn
            expected = graph(*inputs.values())
            given = {name: as_float32(each) for name, each in inputs.items()} if float32 else inputs
            differing += not all(map(_close, run(given), expected))
            inputs |= zip(graph.initial_state, expected[1:], strict=False)
    if differing > 1:  # Rounding may settle a near tie between two choices the other way.
        hint = " A reading may vary in digits that float32 lacks, so leave out --float32." if float32 else ""
        raise TillerError(
            f"The export differs from the policy in {differing} of {2 * _STEPS} steps, so it was not written.{hint}"
        )


def made_up_steps(graph: StepGraph, batch: int, steps: int) -> Iterator[dict[str, Tensor]]:
    """The inputs other than the state, in numbers that a float32 holds. A policy with guards also meets faults."""
    plant = _wander(graph.policy, batch) if isinstance(graph.policy, TaskPolicy) else None
    for step in range(steps):
        drawn = _random_inputs(graph, batch) if plant is None else {"observation": next(plant)}
        drawn = {name: as_float32(each).to(graph.example[name].dtype) for name, each in drawn.items()}
        if "reward" in graph.example:
            drawn["reward"] = torch.randn(batch)
        readings = [each for name, each in drawn.items() if name != "reward" and "action_mask" not in name]
        readings = [each.view(batch, -1) for each in readings if each.is_floating_point()]
        if "status" in graph.outputs and readings and step % _STEPS in _FAULTS:
            leaf = readings[int(torch.randint(len(readings), ()))]
            leaf[0, int(torch.randint(leaf.shape[1], ()))] = _FAULTS[step % _STEPS]
        yield drawn


def _close(found: np.ndarray, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return np.array_equal(found, expected.numpy())
    allowed = _TOLERANCE * expected.abs().clamp(min=1).numpy()
    return found.shape == expected.shape and bool((np.abs(found - expected.numpy()) <= allowed).all())


def _random_inputs(graph: StepGraph, batch: int) -> dict[str, Tensor]:
    """Readings lie where the policy's scaler expects them, since far from there every action is at a bound."""
    scaler = next((each for each in graph.modules() if isinstance(each, ObservationScaler)), None)
    scalers = dict(zip(scaler.paths, scaler.leaves, strict=True)) if scaler else {}
    leaves = zip(graph.example, spec_leaves(graph.specs.observation).items(), strict=False)
    drawn = {name: _draw(leaf, scalers.get(path), batch) for name, (path, leaf) in leaves}
    if isinstance(graph.policy, GuardedPolicy):  # Among many readings, one would always be outside the logs.
        guard, start = graph.policy.reading_guard, 0
        for name in (f"observation.{path}" if path else "observation" for path in graph.policy.leaves):
            part = slice(start, start := start + drawn[name][0].numel())
            flat = drawn[name].reshape(batch, -1).float().clamp(guard.usual_low[part], guard.usual_high[part])
            drawn[name] = flat.reshape(drawn[name].shape)
    for name in graph.example.keys() & {"action_mask", "observation.action_mask"}:
        row = graph.example[name]
        drawn[name] = (torch.rand(batch, *row.shape[1:]) < 0.7).to(row.dtype)
        sizes = getattr(graph.specs.action, "sizes", [row.shape[-1]])
        for choice in drawn[name].split(list(sizes), -1):
            choice[..., int(torch.randint(choice.shape[-1], ()))] = 1
    return drawn


def _wander(policy: TaskPolicy, batch: int) -> Iterator[Tensor]:
    """Readings and positions that change little in a step, as a plant's do. Otherwise every move is a full one."""
    guard, actions, task = policy.reading_guard, policy.action_guard, policy.task
    low, high = guard.usual_low.maximum(guard.valid_low).double(), guard.usual_high.minimum(guard.valid_high).double()
    known, near_zero = high - low < HUGE / 4, torch.zeros_like(low).clamp(low + 1, high - 1)
    low, high = torch.where(known, low, near_zero - 1), torch.where(known, high, near_zero + 1)
    low[len(task.readings) :], high[len(task.readings) :] = actions.low, actions.high
    share = torch.full((batch, len(low)), 0.5, dtype=torch.float64)
    while True:
        for pace in (0.0005, 0.003, 0.02, 0.1):
            for _ in range(_STEPS // 4):
                share = 0.5 + 0.9 * (share - 0.5) + pace * torch.randn_like(share)
                yield low.lerp(high, share)


def _draw(leaf: Leaf, scaler: nn.Module | None, batch: int) -> Tensor:
    if isinstance(leaf, Discrete):
        return leaf.start + torch.randint(leaf.n, (batch,))
    if not isinstance(leaf, Box):
        return torch.tensor(leaf.starts) + torch.stack([torch.randint(size, (batch,)) for size in leaf.sizes], 1)
    if leaf.is_image:
        return torch.randint(256, (batch, *leaf.shape))
    centre, spread = (cast(Tensor, getattr(scaler, name, usual)) for name, usual in (("centre", 0), ("spread", 1)))
    return centre + spread * torch.randn(batch, *leaf.shape, dtype=torch.float64)
