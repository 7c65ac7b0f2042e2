import numpy as np
import pytest

from tiller.core import Box, Discrete, Experience, Specs, TillerError
from tiller.data.sampling.ring_buffer import RingBuffer

SPECS = Specs(observation=Box(()), action=Discrete(2))


def add(ring, count, *, ends=False, mask=None):
    now, no, masks = np.float32([count]), np.array([False]), None if mask is None else np.array([mask])
    return ring.add(
        Experience(
            observation=now,
            action=np.array([0]),
            reward=now,
            next_observation=now + 1,
            terminated=no,
            truncated=no | ends,
            valid=~no,
            action_mask=masks,
            next_action_mask=masks,
        )
    )


def test_a_ring_of_five_never_joins_its_newest_step_to_its_oldest():
    ring = RingBuffer(SPECS, 5)
    for count in range(7):
        last = add(ring, count)
    windows = ring.shift(np.arange(ring.rows)[:, None], np.arange(3))
    assert sorted(ring.observations[windows[ring.is_step[windows].all(1)]].tolist()) == [
        [2, 3, 4],
        [3, 4, 5],
        [4, 5, 6],
    ]
    assert ring.observations[ring.episode_rows(last[0])].tolist() == [2, 3, 4, 5, 6]


def test_a_step_without_a_mask_does_not_inherit_one():
    ring = RingBuffer(SPECS, 2)
    for count in range(6):
        add(ring, count, mask=[True, False] if count < 3 else None)
    assert ring.action_masks.all()


@pytest.mark.parametrize("length", [1, 3, 5, 9])
def test_a_whole_episode_is_stored_as_its_steps_would_be(length):
    def held(ring):
        rows = ring.episode_rows(ring.shift(ring.heads[0], -2))
        columns = (ring.observations, ring.rewards, ring.timesteps, ring.terminated, ring.action_masks)
        return [column[rows].tolist() for column in columns], ring.observations[ring.shift(rows, 1)].tolist()

    whole, stepwise, counts = RingBuffer(SPECS, 5), RingBuffer(SPECS, 5), np.arange(length + 1)
    for _ in range(2):
        whole.add_episode(0, counts, counts[:-1] * 0, counts[:-1], False, np.tile([True, False], (length + 1, 1)))
        for count in range(length):
            add(stepwise, count, ends=count == length - 1, mask=[True, False])
    assert held(whole) == held(stepwise)
    assert whole.is_step.sum() == stepwise.is_step.sum()


def test_each_environment_needs_room():
    with pytest.raises(TillerError, match="at least 8"):
        RingBuffer(SPECS, 7, num_envs=4)
