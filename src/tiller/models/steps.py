"""The logs as a model reads them: standardised rows in unbroken stretches, and the memory at each."""

import numpy as np
import torch
from torch import Tensor

from tiller import ops
from tiller.core import to_torch
from tiller.core.trees import Array, map_tree
from tiller.data import Dataset
from tiller.data.split import select_episodes
from tiller.data.time_limits import at_fixed_length
from tiller.models.encoding import fit_plant_codec, fit_state_codec
from tiller.simulation.codecs import PlantCodec, StateCodec
from tiller.simulation.dynamics import Structure

VITAL = 0.3
"""A fit cannot do without this share of an action's movement."""
_STEPS_ON_END = 2000


class LoggedSteps:
    """Every tensor has a row for each observation that a model may learn from. Most of them begin a step.

    Under a task, episodes that were cut from one stretch are joined again. Without a `codec`, one is fitted.
    """

    def __init__(self, data: Dataset, codec: PlantCodec | StateCodec | None = None) -> None:
        # The final observation of a termination, or the mask beside any, may be a stand-in, and is not learned from.
        closed = data.has_final_observation & ~data.terminated & (data.action_masks is None)
        joined = np.zeros(data.episodes, bool)
        if data.task:
            later = data.observation_starts[1:]
            joined[:-1] = closed[:-1] & (data.observations[later] == data.observations[later - 1]).all(1)
        # A stretch opens with a row at rest in the position that was in force, so that its first move is not lost.
        begins = ~np.roll(joined, 1)
        opens = begins & bool(data.task and len(data.task.observed) > len(data.task.readings))
        sizes = opens + data.lengths + (closed & ~joined)
        episode = np.repeat(np.arange(data.episodes), sizes)
        place = np.arange(sizes.sum()) - (sizes.cumsum() - sizes)[episode]
        time, lengths, first = place - opens[episode], data.lengths[episode], (place == 0) & begins[episode]
        observed, step = (
            data.observation_starts[episode] + time.clip(0),
            data.starts[episode] + time.clip(0, lengths - 1),
        )

        self.data, self.step = data, to_torch(step)
        self.is_step, self.is_start, self.last = to_torch(
            ((time >= 0) & (time < lengths), time == 0, time == lengths - 1)
        )
        # Where the task always ends at one length, a horizon stops there, and no model has to foresee that end.
        self.ended = self.last & to_torch((data.terminated & ~at_fixed_length(data.lengths, data.terminated))[episode])
        self.age, self.left = to_torch(ages(first)), to_torch(ages(np.roll(first, -1)[::-1])[::-1].copy())
        """How many rows of its stretch come before and after each."""
        self.goes_on = self.left > 0
        self.rewards = to_torch(data.rewards[step]).float() * self.is_step

        actions = to_torch(data.actions[step])
        observations, masks = to_torch(map_tree(lambda each: each[observed], (data.observations, data.action_masks)))
        self.codec = codec or (fit_plant_codec(data) if data.task else fit_state_codec(data, observed))
        if isinstance(self.codec, PlantCodec):
            count = sum(self.codec.sizes[:3])
            if observations.shape[1] == count:
                observations = torch.cat([observations, actions[self.previous(torch.arange(len(step)))]], 1)
            measurements, setpoints, disturbances, positions = observations.split(self.codec.sizes, 1)
            self.rows = self.codec.row(
                measurements, disturbances, actions.where(to_torch(time >= 0)[:, None], positions)
            )
            self.context, self.readings = self.codec.context(measurements, setpoints), self.codec.sizes[0]
        else:
            observations = self.codec.encode(observations, masks)
            self.rows = torch.cat([observations, self.codec.action_features(actions)], 1)
            self.context, self.readings = self.rows[:, :0], len(self.codec.layout.readings)
        self.actions = self.codec.sizes[-1] if isinstance(self.codec, PlantCodec) else self.codec.actions
        """How many of a row's last columns are the action's."""
        self.observations = observations
        """As a simulator holds them: a task's readings and positions in force, or else states."""

    def __len__(self) -> int:
        return len(self.rows)

    def following(self, at: Tensor, length: int) -> Tensor:
        """(..., length + 1): the rows `at`, and those after each. The last row of a stretch repeats."""
        return at[..., None] + torch.arange(length + 1).minimum(self.left[at][..., None])

    def preceding(self, at: Tensor, length: int) -> Tensor:
        """(..., length): the rows `at`, and those before each, newest first. The first row of a stretch repeats."""
        return at[..., None] - torch.arange(length).minimum(self.age[at][..., None])

    def previous(self, at: Tensor) -> Tensor:
        """The row before each of `at`. The first row of a stretch stands for its own."""
        return at - (self.age[at] > 0).long()

    def move_shares(self) -> Tensor:
        """(rows, actions): the share of each action's squared moves that was made at each row."""
        actions = self.rows[:, -self.actions :]
        moves = (actions - actions[self.previous(torch.arange(len(self)))]).square()
        return moves / moves.sum(0).clamp(min=1e-30)

    def changes(self, at: Tensor) -> Tensor:
        return self.rows[at + self.goes_on[at], : self.readings] - self.rows[at, : self.readings]


class Memories:
    """What a model remembers at each row. Before its first row, a stretch is taken to have been at rest."""

    def __init__(self, steps: LoggedSteps, structure: Structure) -> None:
        self.steps, self._history = steps, structure.history
        self.warm_up = int(min(structure.history - 1 + max(structure.filters, default=0), steps.age.median()))
        """After this many rows, the memory owes little to that assumption."""
        if (steps.move_shares()[steps.age <= self.warm_up] > VITAL).any():
            self.warm_up = 0  # A step test that begins at once has nothing else to go by.
        first, backwards = (steps.age == 0).flip(0), steps.rows.T.flip(1)
        self._averages = steps.rows.new_empty(*steps.rows.shape, len(structure.filters))
        for at, slowness in enumerate(structure.filters):
            terms = backwards.where(first, backwards / slowness)
            self._averages[..., at] = ops.returns_to_go(terms, first.expand_as(terms), gamma=1 - 1 / slowness).flip(1).T

    def __getitem__(self, at: Tensor) -> Tensor:
        """(..., columns, depth), up to and including the rows `at`."""
        rows = self.steps.preceding(at, self._history + 1)
        plain = torch.cat([self.steps.rows[rows[..., :-1]].mT, self._averages[rows[..., -1]]], -1)
        return torch.cat([plain[..., :1], plain[..., 1:] - plain[..., :1]], -1)

    def warm(self, at: Tensor) -> Tensor:
        """Those of the rows `at` that are past the warm-up, or all if none is."""
        kept = at[self.steps.age[at] >= self.warm_up]
        return kept if len(kept) else at


def ages(first: Array) -> Array:
    """How many rows lie between each and the latest that is a `first`."""
    number = np.arange(len(first))
    return number - np.maximum.accumulate(number * first)


def at_most(data: Dataset, steps: int, fewest: int = 1) -> Dataset:
    """About `steps` of the logs, in at least `fewest` pieces drawn at random. Under a task, those span episodes."""
    if data.steps <= steps:
        return data
    piece = np.unique(data.starts // _STEPS_ON_END, return_inverse=True)[1] if data.task else np.arange(data.episodes)
    sizes = np.bincount(piece, data.lengths)
    order = np.random.default_rng(0).permutation(len(sizes))
    count = max(fewest, int(np.searchsorted(sizes[order].cumsum(), steps, "right")))
    return select_episodes(data, np.isin(piece, order[:count]))


def thinned(rows: Tensor, count: int) -> Tensor:
    """At most `count` of `rows`, evenly spread."""
    return rows if len(rows) <= count else rows[torch.arange(count) * len(rows) // count]


def subsample(rows: Tensor, count: int) -> Tensor:
    """At most `count` of `rows`, at random."""
    return rows[torch.randperm(len(rows))[:count]]
