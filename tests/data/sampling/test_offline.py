import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import TillerError
from tiller.core import TransitionSampling, WindowSampling, to_torch
from tiller.data import from_steps, make_sampler

EPISODES = st.lists(
    st.tuples(st.lists(st.integers(-9, 9), min_size=1, max_size=6), st.booleans()), min_size=1, max_size=5
)


def every(data, request):
    sampler = make_sampler(data, request)
    return sampler[torch.arange(len(sampler))]


def transitions(data, gamma=1.0, **more):
    return every(data, TransitionSampling(batch_size=1, gamma=gamma, **more))


def build(episodes, finals):
    """Step t of episode e observes 100 e + t, and its action is that plus a half."""
    rows = [
        (100 * e + t, reward, t == len(rewards) - 1, ended)
        for e, (rewards, ended) in enumerate(episodes)
        for t, reward in enumerate(rewards)
    ]
    seen, rewards, last, ended = map(np.array, zip(*rows, strict=True))
    return from_steps(seen, seen + 0.5, rewards, last & ended, last, next_observations=seen + 1 if finals else None)


def test_one_step_episodes_are_all_kept():
    data = from_steps([0, 1, 2], [0, 0, 0], [4, 5, 6], [1, 1, 1])
    batch = transitions(data)
    assert data.episodes == 3 and (batch.reward + batch.discount * 10).tolist() == [4, 5, 6]


def test_a_last_step_leads_to_its_own_final_observation():
    data = from_steps([0, 1, 10, 11, 12], [0] * 5, [0] * 5, [0, 1, 0, 0, 0], next_observations=[1, 2, 11, 12, 13])
    assert (data.lengths.tolist(), data.terminated.tolist()) == ([2, 3], [True, False])
    assert transitions(data).next_observation.tolist() == [1, 2, 11, 12, 13]


def test_termination_wins_over_truncation():
    data = from_steps([0], [0], [3], [1], [1], next_observations=[1])
    batch = transitions(data)
    assert data.episodes == 1 and (batch.reward + batch.discount * 10).tolist() == [3]


@pytest.mark.parametrize(("ended", "targets"), [(False, [4, 6]), (True, [2, 2])])
def test_n_steps_stop_at_the_end_of_the_episode(ended, targets):
    batch = transitions(build([([1, 2], ended), ([100], True)], finals=True), gamma=0.5, n_step=3)
    assert (batch.reward + batch.discount * 8).tolist()[:2] == targets
    assert batch.next_observation.tolist()[:2] == [2, 2]


@given(EPISODES, st.booleans(), st.integers(1, 4), st.sampled_from([0.0, 0.5, 1.0]))
def test_transitions_match_a_plain_loop(episodes, finals, n, gamma):
    expected = []
    for e, (rewards, ended) in enumerate(episodes):
        known = len(rewards) if finals or ended else len(rewards) - 1
        for t in range(known):
            span = min(n, known - t)
            over = ended and t + span == known
            total = sum(gamma**k * (rewards[t + k] - 1) for k in range(span))
            reached = None if over and not finals else 100 * e + t + span
            expected.append((100 * e + t, 100 * e + t + 0.5, total, 0 if over else gamma**span, span, over, reached))
    data = build(episodes, finals)
    if not expected:
        with pytest.raises(TillerError, match="known outcome"):
            transitions(data)
        return
    b = transitions(data, gamma, n_step=n, reward_scaler=lambda reward: reward - 1)
    fields = (b.observation, b.action[:, 0], b.reward, b.discount, b.steps, b.terminated, b.next_observation)
    rows = zip(*(field.tolist() for field in fields), strict=True)
    assert [(*row[:6], None if row[5] and not finals else row[6]) for row in rows] == expected


@given(EPISODES, st.booleans(), st.integers(1, 5))
def test_windows_match_a_plain_loop(episodes, finals, length):
    expected = []
    for e, (rewards, ended) in enumerate(episodes):
        for end in range(len(rewards)):
            real = list(range(max(0, end - length + 1), end + 1))
            steps = real + [end] * (length - len(real))
            expected.append(
                {
                    "observation": [100 * e + t for t in steps],
                    "action": [[100 * e + t + 0.5] for t in steps],
                    "reward": [rewards[t] - 1 for t in steps],
                    "return_to_go": [sum(reward - 1 for reward in rewards[t:]) for t in steps],
                    "timestep": steps,
                    "terminated": [ended and t == len(rewards) - 1 for t in steps],
                    "mask": [at < len(real) for at in range(length)],
                }
            )
    batch = every(build(episodes, finals), WindowSampling(batch_size=1, length=length, reward_scaler=lambda r: r - 1))
    for name in expected[0]:
        assert getattr(batch, name).tolist() == [window[name] for window in expected], name


def test_only_the_best_episodes_are_drawn_and_a_generator_repeats_its_draws():
    data = build([([reward], True) for reward in (3, 9, 1, 7, 2, 0, 8, 4, 5, 6)], finals=False)
    request = WindowSampling(batch_size=100, length=1, best_fraction=0.3)
    one, other = (make_sampler(data, request, torch.Generator().manual_seed(0)).sample().reward for _ in range(2))
    assert set(one.ravel().tolist()) == {7, 8, 9} and torch.equal(one, other)


def test_masks_follow_their_observations():
    masks = [[True, False], [False, True], [True, False]]
    data = from_steps([0, 1, 5], [0, 1, 0], [0] * 3, [0, 1, 1], next_observations=[1, 2, 6], action_masks=masks)
    batch = transitions(data)
    assert batch.action_mask.tolist() == masks
    assert batch.next_action_mask.tolist() == [[False, True], [True, True], [True, True]]


@pytest.mark.parametrize(
    "request_", [TransitionSampling(batch_size=4, gamma=0.9), WindowSampling(batch_size=4, length=3)]
)
def test_observations_held_as_tensors_as_on_a_gpu_give_the_same_batches(request_):
    ends = np.arange(9) % 3 == 2
    data = from_steps({"x": np.arange(9.0)[:, None]}, np.linspace(0, 1, 9)[:, None], np.ones(9), ends, ends & False)
    placed = dataclasses.replace(data, observations=to_torch(data.observations))
    one, other = (make_sampler(each, request_, torch.Generator().manual_seed(0)).sample() for each in (data, placed))
    torch.testing.assert_close(vars(one), vars(other))
