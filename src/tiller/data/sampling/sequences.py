"""Sequences that run on from one episode into the next, from logs or from a ring."""

import numpy as np
import numpy.typing as npt
import torch

from tiller.core import Sequences, SequenceSampling
from tiller.data.dataset import Dataset
from tiller.data.sampling.gather import gather
from tiller.data.sampling.ring_buffer import RingBuffer


class SequenceSampler:
    """Draws `Sequences` from logs, with replacement. The first episode follows the last."""

    def __init__(self, data: Dataset, request: SequenceSampling, generator: torch.Generator | None = None) -> None:
        self._data, self._request, self._generator = data, request, generator
        # A termination is a known outcome even where its observation was not logged.
        self.sizes = data.lengths + (data.has_final_observation | data.terminated)
        """How many places each episode takes."""
        self._ends = np.cumsum(self.sizes)

    def __len__(self) -> int:
        return int(self._ends[-1])

    def sample(self) -> Sequences:
        return self[torch.randint(len(self), (self._request.batch_size,), generator=self._generator)]

    def __getitem__(self, numbers: npt.ArrayLike) -> Sequences:
        """The sequences that start at these places, counted in the order of the log."""
        data, places = self._data, (np.asarray(numbers)[:, None] + np.arange(self._request.length)) % len(self)
        episode = np.searchsorted(self._ends, places, side="right")
        time = places - (self._ends - self.sizes)[episode]
        final, step = time == data.lengths[episode], data.starts[episode] + np.maximum(time - 1, 0)
        missing = final & ~data.has_final_observation[episode]
        rows = data.observation_starts[episode] + time - missing
        return Sequences(
            observation=gather(data.observations, rows),
            previous_action=gather(data.actions, step),
            reward=gather(data.rewards, step).float() * torch.from_numpy(time > 0),
            first=torch.from_numpy(time == 0),
            terminal=torch.from_numpy(final & data.terminated[episode]),
            observed=torch.from_numpy(~missing),
            action_mask=gather(data.action_masks, rows),
        )


def draw_sequences(ring: RingBuffer, count: int, length: int, random: np.random.Generator) -> Sequences:
    """Sequences from evenly drawn rows of a ring. In each buffer, the oldest row follows the newest."""
    behind = np.minimum(ring.written, ring.rows_per_env - 1)
    sizes = behind + (ring.clocks > 0)  # In a running episode, the head holds the latest observation.
    envs = random.choice(len(sizes), (count, 1), p=sizes / sizes.sum())
    places = (random.integers(sizes[envs]) + np.arange(length)) % sizes[envs]
    rows = ring.shift(ring.heads[envs], places - behind[envs])
    before = ring.shift(rows, -1)
    follows = torch.from_numpy((places > 0) & ring.is_step[before])
    return Sequences(
        observation=gather(ring.observations, rows),
        previous_action=gather(ring.actions, before),
        reward=gather(ring.rewards, before) * follows,
        first=~follows,
        terminal=gather(ring.terminated, before) & follows,
        observed=torch.ones_like(follows),
        action_mask=gather(ring.action_masks, rows),
    )
