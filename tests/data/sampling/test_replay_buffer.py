import itertools
import math

import numpy as np
import optree
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller.core import (
    NAMESPACE,
    Box,
    Discrete,
    Experience,
    Replay,
    Specs,
    TillerError,
    TransitionSampling,
    WindowSampling,
)
from tiller.data import ReplaySampler, from_steps

SPECS = Specs(observation=Box(()), action=Discrete(3))


def legal(observation):
    return (np.asarray(observation)[..., None] + np.arange(3)) % 3 != 1


def add(sampler, observations, rewards, endings, *, masked=False):
    """One step a lane, from observation x to x + 1. An ending is "", "terminated", "truncated" or "idle"."""
    now, endings = np.float32(observations), np.array(endings)
    sampler.add(
        Experience(
            observation=now,
            action=now.astype(int) % 3,
            reward=np.array(rewards),
            next_observation=now + 1,
            terminated=endings == "terminated",
            truncated=(endings == "truncated") | (endings == "idle"),
            valid=endings != "idle",
            action_mask=legal(now) if masked else None,
            next_action_mask=legal(now + 1) if masked else None,
        )
    )


def transitions(replay, *, size=400, data=None, folder=None, **request):
    request = TransitionSampling(batch_size=size, gamma=0.5, replay=replay, **request)
    return ReplaySampler(SPECS, request, data=data, folder=folder, seed=0)


def windows(replay, *, data=None, **request):
    return ReplaySampler(SPECS, WindowSampling(batch_size=400, length=3, replay=replay, **request), data=data, seed=0)


def rows(batch, *names):
    def frozen(value):
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    return set(zip(*(frozen(getattr(batch, name).tolist()) for name in names), strict=True))


@pytest.mark.parametrize(("ending", "targets"), [("truncated", [4, 6]), ("terminated", [2, 2])])
def test_n_step_targets_stop_at_the_end_of_the_episode(ending, targets):
    sampler = transitions(Replay(capacity=9), n_step=3)
    for observation, reward, end in [(0, 1, ""), (1, 2, ending), (50, 100, "")]:
        add(sampler, [observation], [reward], [end])
    found = sorted(rows(sampler.sample(), "observation", "next_observation", "reward", "discount"))[:2]
    assert [(reached, reward + 8 * discount) for _, reached, reward, discount in found] == [(2, t) for t in targets]


def test_full_windows_of_a_ring_of_five():
    sampler = windows(Replay(capacity=5))
    for count in range(7):
        add(sampler, [count], [0], ["truncated" if count == 6 else ""])
    full = {seen for seen, real in rows(sampler.sample(), "observation", "mask") if all(real)}
    assert full == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}


def histories(num_envs):
    step = st.tuples(st.integers(-4, 4), st.sampled_from([""] * 6 + ["terminated", "truncated", "idle"]))
    return st.lists(st.lists(step, min_size=num_envs, max_size=num_envs), min_size=6, max_size=24)


def play(sampler, history, lane_capacity):
    """Feed the sampler, and after each step give the model: (episode, t) for every step that should be held.

    An episode is a list of (observation, doubled reward, ending). In a lane, a step and each observation that no step
    has left yet take one place each.
    """
    num_envs, fresh = range(len(history[0])), itertools.count(0, 30)
    places, episodes, firsts = [[] for _ in num_envs], [[] for _ in num_envs], [next(fresh) for _ in num_envs]
    for steps in history:
        observations = [firsts[lane] + len(episodes[lane]) for lane in num_envs]
        add(sampler, observations, *zip(*steps, strict=True), masked=True)
        for lane, (reward, ending) in enumerate(steps):
            if ending == "idle":
                continue
            if episodes[lane]:
                places[lane].pop()
            places[lane] += [(episodes[lane], len(episodes[lane])), None]
            places[lane] = places[lane][-lane_capacity - 1 :]
            episodes[lane].append((observations[lane], 2 * reward, ending))
            if ending:
                episodes[lane], firsts[lane] = [], next(fresh)
        yield [place for lane in places for place in lane if place]


def mask_of(observation):
    return tuple(legal(observation).tolist())


@given(st.integers(1, 3).flatmap(histories), st.integers(2, 6), st.integers(1, 8), st.sampled_from([0, 1]))
def test_transitions_match_a_plain_model(history, lane_capacity, n_step, priority):
    def discounted(steps):
        return sum(reward * 0.5**k for k, (_, reward, _) in enumerate(steps))

    def expected(episode, t):
        steps, now = episode[t : t + n_step], episode[t][0]
        reached, ended = now + len(steps), steps[-1][2] == "terminated"
        next_action = (reached if t + len(steps) < len(episode) else reached - 1) % 3
        to_go = discounted(episode[t:]) if episode[-1][2] else -math.inf
        outcome = (discounted(steps), reached, 0 if ended else 0.5 ** len(steps), ended, len(steps))
        return (now, now % 3, *outcome, next_action, np.float32(to_go).item(), mask_of(now), mask_of(reached))

    replay = Replay(capacity=lane_capacity * len(history[0]), envs=len(history[0]), priority=priority)
    sampler = transitions(
        replay, n_step=n_step, reward_scaler=lambda r: 2 * r, with_next_action=True, with_return_to_go=True
    )
    names = ("observation", "action", "reward", "next_observation", "discount", "terminated", "steps")
    for held in play(sampler, history, lane_capacity):
        assert sampler.ready == bool(held)
        if held:
            found = rows(sampler.sample(), *names, "next_action", "return_to_go", "action_mask", "next_action_mask")
            assert found == {expected(*place) for place in held}


@given(st.integers(1, 3).flatmap(histories), st.integers(2, 6))
def test_windows_match_a_plain_model(history, lane_capacity):
    def expected(episode, end, held):
        times = [t for t in range(end - 2, end + 1) if (episode, t) in held]
        columns = [
            (now, now % 3, reward, sum(step[1] for step in episode[t:]), t, ending == "terminated", mask_of(now))
            for t in (times + [end] * 2)[:3]
            for now, reward, ending in [episode[t]]
        ]
        return (*zip(*columns, strict=True), tuple(k < len(times) for k in range(3)))

    replay = Replay(capacity=lane_capacity * len(history[0]), envs=len(history[0]))
    sampler = windows(replay, reward_scaler=lambda r: 2 * r)
    names = ("observation", "action", "reward", "return_to_go", "timestep", "terminated", "action_mask", "mask")
    for held in play(sampler, history, lane_capacity):
        finished = [(episode, t) for episode, t in held if episode[-1][2]]
        assert sampler.ready == bool(finished)
        if finished:
            assert rows(sampler.sample(), *names) == {expected(*place, held) for place in finished}


def test_a_replay_with_nothing_to_draw_says_so_and_a_rare_episode_is_found():
    sampler = windows(Replay(capacity=10_000, envs=100))
    for count in range(50):
        add(sampler, [count] * 100, [0] * 100, [""] + ["idle" if count == 49 else ""] * 99)
    with pytest.raises(TillerError, match="no finished episode"):
        sampler.sample()
    add(sampler, [50] * 100, [0] * 100, ["terminated"] + ["idle"] * 99)
    assert set(sampler.sample().observation[:, -1].tolist()) == set(range(51))


def test_uniform_draws_are_even_across_lanes_of_unequal_fill():
    sampler = transitions(Replay(capacity=20, envs=2), size=8000)
    for count in range(3):
        add(sampler, [count, 3], [0, 0], ["", "idle" if count else "terminated"])
    assert np.bincount(sampler.sample().observation.long()) / 8000 == pytest.approx([0.25] * 4, abs=0.02)


def test_prioritised_frequencies_and_weights():
    sampler = transitions(Replay(capacity=9, priority=0.5, importance=0.5), size=10_000)
    for count in range(3):
        add(sampler, [count], [0], [""])
    sampler.prioritise(torch.tensor([1.0, -4.0, 16.0])[sampler.sample().observation.long()])
    add(sampler, [3], [0], [""])  # A new step takes the highest priority so far: 1, 2, 4 and 4.
    batch = sampler.sample()
    assert np.bincount(batch.observation.long()) / 10_000 == pytest.approx(np.array([1, 2, 4, 4]) / 11, abs=0.02)
    torch.testing.assert_close(batch.weight, torch.tensor([1, 0.5**0.5, 0.5, 0.5])[batch.observation.long()])


def test_errors_that_come_late_do_not_revive_a_step_that_made_way():
    sampler = transitions(Replay(capacity=2, priority=1))
    for count in range(3):
        add(sampler, [count], [0], [""])
        if count == 1:
            sampler.sample()
    sampler.prioritise(torch.ones(400))
    assert rows(sampler.sample(), "observation", "next_observation") == {(1, 2), (2, 3)}


def logs(returns=(1, 5, 3), masked=False):
    """Episodes of two steps, whose observations are 100 times their return, and that plus 1."""
    seen = np.array([100.0 * total + t for total in returns for t in range(2)])
    rewards, ends = np.repeat(returns, 2) / 2, np.tile([0, 1], len(returns))
    masks = np.tile([True, False, False], (len(seen), 1)) if masked else None
    return from_steps(seen, seen * 0, rewards, ends, action_masks=masks, action_spec=Discrete(3))


def test_memory_mapped_equals_in_memory(tmp_path):
    samplers = [
        transitions(Replay(capacity=5, memory_mapped=mapped), folder=tmp_path / str(mapped), n_step=2, data=logs())
        for mapped in (False, True)
    ]
    for sampler, count in itertools.product(samplers, range(9)):
        add(sampler, [count], [count], ["truncated" if count == 6 else ""])
    torch.testing.assert_close(*(optree.tree_leaves(each.sample(), namespace=NAMESPACE) for each in samplers))
    (file,) = tmp_path.glob("*/*")
    np.testing.assert_array_equal(np.load(file), samplers[0].ring.observations)
    with pytest.raises(TillerError, match="needs a folder"):
        transitions(Replay(memory_mapped=True))


@pytest.mark.parametrize(("share", "fresh"), [(0, 8), (0.25, 6), (1, 0)])
@pytest.mark.parametrize("priority", [0, 1])
def test_logs_fill_their_share_of_a_batch(share, fresh, priority):
    sampler = transitions(Replay(capacity=9, logged_share=share, priority=priority), size=8, data=logs(masked=True))
    add(sampler, [7], [0], [""])
    sampler.sample()
    sampler.prioritise(torch.ones(8))
    batch = sampler.sample()
    assert (batch.observation < 100).tolist() == [True] * fresh + [False] * (8 - fresh)
    if share:
        assert batch.action_mask.sum(1).tolist() == [3] * fresh + [1] * (8 - fresh)
    if priority:
        assert batch.weight.tolist() == [1] * 8


def test_the_best_logged_episodes_seed_the_replay_and_the_worse_makes_way_first():
    sampler = windows(Replay(capacity=5, logged_share=0), data=logs(), seed_replay=True)
    assert {row for row in rows(sampler.sample(), "observation", "return_to_go", "terminated") if row[2][1]} == {
        ((500, 501, 501), (5, 2.5, 2.5), (False, True, True)),
        ((300, 301, 301), (3, 1.5, 1.5), (False, True, True)),
    }
    add(sampler, [7], [2], ["truncated"])
    assert rows(sampler.sample(), "observation") == {((7, 7, 7),), ((500, 500, 500),), ((500, 501, 501),)}


def test_seeding_several_lanes_keeps_whole_episodes():
    sampler = windows(Replay(capacity=14, envs=2, logged_share=0), data=logs(range(1, 9)), seed_replay=True)
    assert set(sampler.sample().observation.flatten().tolist()) == {100 * r + t for r in (5, 6, 7, 8) for t in (0, 1)}


def test_only_the_best_episodes_are_drawn_by_their_whole_return():
    sampler = windows(Replay(capacity=20), best_fraction=0.5)

    def play(start, rewards):
        for time, reward in enumerate(rewards):
            add(sampler, [start + time], [reward], ["truncated" if time == len(rewards) - 1 else ""])
        return set(sampler.sample().observation.flatten().tolist())

    assert play(10, [0, 3]) == {10, 11}
    assert play(20, [9, -5]) == {20, 21}
    assert play(30, [5, 0, 0, 0]) == {30, 31, 32, 33}
