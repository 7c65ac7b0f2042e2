"""From the logs' own units to the standardised rows that a model reads, and back."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tiller import nn
from tiller.core import Box, Specs, Step, TillerError, Tree, flat_size, lookup, spec_leaves
from tiller.core.specs import Discrete, Leaf
from tiller.core.trees import unflatten_dotted
from tiller.tasks import Task


class PlantCodec(torch.nn.Module):
    """Under a task, a row is the measurements, the disturbances and the actions. A setpoint moves nothing."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.names = [*task.measurements, *task.disturbances, *task.actions]
        self.sizes = [len(each) for each in (task.measurements, task.setpoints, task.disturbances, task.actions)]
        """Of the parts of what a policy observes."""
        self.followers = [list(task.measurements).index(tag.of) for tag in task.setpoints.values()]
        self.centre, self.spread = (_doubles(len(self.names)) for _ in range(2))

    def row(self, measurements: Tensor, disturbances: Tensor, actions: Tensor) -> Tensor:
        return ((torch.cat([measurements, disturbances, actions], -1) - self.centre) / self.spread).float()

    def context(self, measurements: Tensor, setpoints: Tensor) -> Tensor:
        """What a learned reward is shown of the setpoints: their errors."""
        return ((setpoints - measurements[..., self.followers]) / self.spread[self.followers]).float()

    def readings(self, standardised: Tensor) -> Tensor:
        """The measurements in the plant's units."""
        count = self.sizes[0]
        return self.centre[:count] + self.spread[:count] * standardised


@dataclasses.dataclass(frozen=True, kw_only=True)
class StateLayout:
    """Which columns of a flattened observation, with its mask, are readings, and which form each symbol."""

    readings: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    sizes: tuple[int, ...]
    """How many values each symbol has."""
    mask: int
    """The length of a mask of legal actions, or 0."""


class StateCodec(torch.nn.Module):
    """Without a task, a row is a state and then the action's features.

    A state is its standardised readings, the one-hot of each of its symbols, and the standardised values that those
    stand for. A one-hot tells symbols apart, and their values let a network see which are alike.
    """

    def __init__(self, specs: Specs, layout: StateLayout) -> None:
        super().__init__()
        self.specs, self.layout, self._leaves = specs, layout, spec_leaves(specs.observation)
        self._shapes = [*map(_shape, self._leaves.values()), *([(layout.mask,)] if layout.mask else [])]
        switched = [column for group in layout.groups for column in group]
        self.order = [*layout.readings, *switched]
        self.width = len(self.order) + sum(layout.sizes)
        """Of a state."""
        self.centre, self.spread = (_doubles(len(self.order)) for _ in range(2))
        """In the order of a state."""
        self.whole = torch.nn.Buffer(torch.zeros(len(layout.readings), dtype=torch.bool))
        self.values = _doubles(sum(layout.sizes), len(switched))
        """What each value of each symbol puts in the columns of its group."""
        self.scale_action = nn.ObservationScaler(specs.action)
        self.actions = flat_size(specs.action)
        self._back = sorted(range(len(self.order)), key=self.order.__getitem__)

    def encode(self, observation: Tree, mask: Tensor | None) -> Tensor:
        """The states of observations (N, ...). A combination that was never logged counts as the nearest that was."""
        table, count = flatten_observation(self.specs, observation, mask)[:, self.order], len(self.layout.readings)
        one_hots, start = [], 0
        for group, values in zip(self.layout.groups, self.values.split(self.layout.sizes), strict=False):
            columns = slice(start, start := start + len(group))
            spread = self.spread[count:][columns]
            nearest = torch.cdist(table[:, count:][:, columns] / spread, values[:, columns] / spread).argmin(1)
            one_hots.append(torch.nn.functional.one_hot(nearest, len(values)).float())
        return self.state(((table - self.centre) / self.spread)[:, :count].float(), one_hots)

    def state(self, readings: Tensor, one_hots: Sequence[Tensor]) -> Tensor:
        if not one_hots:
            return readings
        chosen, count = torch.cat(list(one_hots), -1), len(self.layout.readings)
        values = (chosen.double() @ self.values - self.centre[count:]) / self.spread[count:]
        return torch.cat([readings, chosen, values.float()], -1)

    def readings(self, standardised: Tensor) -> Tensor:
        """The readings in the logs' units."""
        count = len(self.layout.readings)
        return self.centre[:count] + self.spread[:count] * standardised

    def action_features(self, actions: Tensor) -> Tensor:
        """From (B, ...) in the logs' units: standardised numbers, or one-hots."""
        return self.scale_action(actions).reshape(len(actions), -1)

    def step(self, states: Tensor, reward: Tensor) -> Step:
        """What a policy is shown of states (B, width), in the logs' units. Gradients pass through the rounding."""
        count = len(self.layout.readings)
        table = self.readings(states[:, :count])
        table = table + ((table.round() - table) * self.whole).detach()
        if self.layout.sizes:
            switches = states[:, count : count + len(self.values)].double() @ self.values
            table = torch.cat([table, switches], 1)[:, self._back]
        widths = [math.prod(shape) for shape in self._shapes]
        parts = [
            part.reshape(len(table), *shape) for part, shape in zip(table.split(widths, 1), self._shapes, strict=True)
        ]
        mask = parts.pop().bool() if self.layout.mask else None
        if mask is not None:
            mask = mask | ~mask.any(-1, keepdim=True)  # Flags that are predicted one by one may all come out unset.
        leaves = {
            path: part.to(getattr(torch, leaf.dtype) if isinstance(leaf, Box) else torch.long)
            for (path, leaf), part in zip(self._leaves.items(), parts, strict=True)
        }
        return Step(observation=unflatten_dotted(self.specs.observation, leaves), reward=reward, action_mask=mask)


def flatten_observation(specs: Specs, observation: Tree, mask: Tensor | None) -> Tensor:
    """(N, columns): every number of each observation, and then its mask."""
    parts = [lookup(observation, path) for path in spec_leaves(specs.observation)] + ([] if mask is None else [mask])
    return torch.cat([part.reshape(len(part), -1).double() for part in parts], 1)


def require_vectors(specs: Specs) -> None:
    if any(isinstance(leaf, Box) and leaf.is_image for leaf in spec_leaves(specs.observation).values()):
        raise TillerError("This model predicts readings, and these observations hold images. Train dreamer on those.")


def _shape(leaf: Leaf) -> tuple[int, ...]:
    return () if isinstance(leaf, Discrete) else leaf.shape


def _doubles(*shape: int) -> Tensor:
    return torch.nn.Buffer(torch.ones(shape, dtype=torch.float64))
