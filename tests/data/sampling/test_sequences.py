import numpy as np
import pytest

from tiller.core import Box, Discrete, Experience, SequenceSampling, Specs
from tiller.data import from_steps, make_sampler
from tiller.data.sampling.ring_buffer import RingBuffer
from tiller.data.sampling.sequences import draw_sequences


def column(*values):
    return np.array(values, np.float32)[:, None]


def test_logged_sequences_pair_each_observation_with_what_led_to_it():
    data = from_steps(
        column(0, 1, 10),
        [0, 1, 2],
        [5, 6, 7],
        [0, 1, 0],
        [0, 0, 1],
        next_observations=column(1, 2, 11),
    )
    batch = make_sampler(data, SequenceSampling(batch_size=1, length=6))[[0]]
    assert batch.observation.flatten().tolist() == [0, 1, 2, 10, 11, 0]
    assert batch.reward.tolist() == [[0, 5, 6, 0, 7, 0]]
    assert batch.previous_action[~batch.first].tolist() == [0, 1, 2]
    assert batch.first.int().tolist() == [[1, 0, 0, 1, 0, 1]]
    assert batch.terminal.int().tolist() == [[0, 0, 1, 0, 0, 0]]
    assert batch.observed.all()


def test_without_final_observations_a_termination_keeps_its_reward_and_a_truncation_does_not():
    data = from_steps(column(0, 1, 10, 11), [0, 1, 0, 1], [5, 6, 7, 8], [0, 1, 0, 0], [0, 0, 0, 1])
    batch = make_sampler(data, SequenceSampling(batch_size=1, length=6))[[0]]
    assert batch.reward.tolist() == [[0, 5, 6, 0, 7, 0]]
    assert batch.observed.int().tolist() == [[1, 1, 0, 1, 1, 1]]
    assert batch.observation[batch.observed].flatten().tolist() == [0, 1, 10, 11, 0]


@pytest.mark.parametrize("seed", range(5))
def test_a_wrapped_ring_never_joins_steps_that_did_not_follow_each_other(seed):
    """Observations count up by 1 within an episode and jump by 100 after it. A reward is the observation it led to."""
    random, now = np.random.default_rng(seed), np.array([0.0, 1e5], np.float32)
    ring, terminals = RingBuffer(Specs(observation=Box((1,)), action=Discrete(2)), capacity=20, num_envs=2), set()
    for _ in range(60):
        terminated, truncated = random.random((2, 2)) < 0.15
        step = {"observation": now[:, None], "action": now % 2, "reward": now + 1, "next_observation": now[:, None] + 1}
        ring.add(Experience(**step, terminated=terminated, truncated=truncated, valid=np.ones(2, bool)))
        terminals |= set((now + 1)[terminated].tolist())
        now = now + 1 + 100 * (terminated | truncated).astype(np.float32)

        batch = draw_sequences(ring, 8, 5, random)
        seen, follows = batch.observation[..., 0], ~batch.first
        assert (follows[:, 1:] == (seen.diff() == 1)).all()
        assert (batch.reward == seen * follows).all()
        assert (batch.previous_action == (seen - 1) % 2)[follows].all()
        assert batch.terminal[follows].tolist() == [value in terminals for value in seen[follows].tolist()]
