"""PettingZoo environments as one agent, from their names to the transitions that a team learns from."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st
from mpe2 import simple_world_comm_v3
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe

from tiller.core import Box, Discrete, Replay, Status, TillerError, TransitionSampling, team_members
from tiller.data import ReplaySampler
from tiller.envs import Collector, EnvOptions, play_episodes, specs_from_env, with_options
from tiller.envs.ids import imports_module, split_arguments
from tiller.envs.making import env_family, make_env, require_fit
from tiller.nn import RandomPolicy

ABSENT, ACTING, TRUNCATED, TERMINATED = Status
CASE = {"b": (0, 2, TERMINATED), "a": (0, 5, TRUNCATED)}


class Shifts(ParallelEnv):
    """Each member has (time it joins, time it leaves, how). All see the time, and the k-th earns 10^k times it."""

    def __init__(self, shifts=CASE, mask=None):
        self.shifts, self.possible_agents, self.mask = shifts, list(shifts), mask

    def observation_space(self, agent):
        return spaces.Box(0, 99, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=5)

    def reset(self, seed=None, options=None):
        self.time = 0
        observations, _, _, _, infos = self.show()
        return observations, infos

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(self.mask is None or self.mask[action - 5] for action in actions.values())
        self.time += 1
        return self.show()

    def show(self):
        shown = [name for name, (joins, leaves, _) in self.shifts.items() if joins <= self.time <= leaves]
        ends = {name: self.shifts[name][2] if self.time == self.shifts[name][1] else None for name in shown}
        self.agents = [name for name in shown if ends[name] is None]
        return (
            {name: np.float32([self.time]) for name in shown},
            {name: self.time * 10 ** sorted(self.shifts).index(name) for name in shown},
            {name: ends[name] == TERMINATED for name in shown},
            {name: ends[name] is not None for name in shown},  # Termination wins when both are set.
            {name: {} if self.mask is None else {"action_mask": self.mask} for name in shown},
        )


def replayed(source, steps, *, n_step=1, mode=AutoresetMode.DISABLED):
    """For each member, the distinct (time, reward, discount, next time) that it acted in, with a discount of 0.5."""
    specs = specs_from_env(source)
    collector = Collector(SyncVectorEnv([lambda: make_env(source)], autoreset_mode=mode), RandomPolicy(specs), 0)
    request = TransitionSampling(batch_size=256, gamma=0.5, n_step=n_step, replay=Replay(capacity=16))
    sampler = ReplaySampler(specs, request, seed=0)
    for _ in range(steps):
        sampler.add(collector.step())
    batch, found = sampler.sample(), {}
    assert torch.equal(batch.terminated, batch.next_observation["status"] == TERMINATED)
    for i, name in enumerate(team_members(specs)):
        now, then = (each["members"][name][:, 0] for each in (batch.observation, batch.next_observation))
        rows = torch.stack([now, batch.reward[:, i], batch.discount[:, i], then], 1)
        found[name] = sorted(set(map(tuple, rows[batch.observation["status"][:, i] == ACTING].tolist())))
    return found


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_member_that_terminates_keeps_its_last_reward_and_has_no_later_transition(mode):
    assert replayed(Shifts, 12, mode=mode) == {
        "a": [(0, 1, 0.5, 1), (1, 2, 0.5, 2), (2, 3, 0.5, 3), (3, 4, 0.5, 4), (4, 5, 0.5, 5)],
        "b": [(0, 10, 0.5, 1), (1, 20, 0, 2)],
    }


@given(
    st.tuples(st.integers(1, 6), st.sampled_from([TRUNCATED, TERMINATED])),
    st.tuples(st.integers(1, 6), st.sampled_from([TRUNCATED, TERMINATED])),
    st.integers(1, 4),
    st.integers(6, 40),
)
def test_n_step_returns_stop_where_a_member_leaves(first, second, n_step, steps):
    shifts = {"a": (0, *first), "b": (0, *second)}
    found = replayed(lambda: Shifts(shifts), steps, n_step=n_step)
    for (name, (_, leaves, how)), unit in zip(shifts.items(), (1, 10), strict=True):
        assert found[name]
        for time, reward, discount, reached in found[name]:
            assert time < reached <= min(time + n_step, *(end for end in (first[0], second[0]) if end > time))
            span = int(reached - time)
            assert reward == sum(0.5**k * unit * (time + 1 + k) for k in range(span))
            assert discount == (0 if (reached, how) == (leaves, TERMINATED) else 0.5**span)


def test_a_span_is_as_long_as_it_may_be():
    assert replayed(Shifts, 5, n_step=2)["a"] == [
        (0, 2, 0.25, 2),
        (1, 2, 0.5, 2),
        (2, 5, 0.25, 4),
        (3, 6.5, 0.25, 5),
        (4, 5, 0.5, 5),
    ]


def test_members_join_and_leave_and_the_episode_lasts_until_none_acts():
    env = make_env(lambda: Shifts({"a": (0, 2, TRUNCATED), "b": (1, 4, TERMINATED)}))
    assert env.reset()[0]["status"].tolist() == [ACTING, ABSENT]
    steps = [env.step({"a": 5, "b": 5}) for _ in range(4)]
    assert all(env.observation_space.contains(step[0]) for step in steps)
    assert [(step[0]["status"].tolist(), step[0]["members"]["a"].item(), *step[1:4]) for step in steps] == [
        ([ACTING, ACTING], 1, 5.5, False, False),
        ([TRUNCATED, ACTING], 2, 11, False, False),
        ([ABSENT, ACTING], 0, 15, False, False),
        ([ABSENT, TERMINATED], 0, 20, True, False),
    ]


def test_the_adapter_shows_what_the_environment_does():
    theirs, ours = simple_world_comm_v3.parallel_env(max_cycles=3), make_env("mpe2.simple_world_comm_v3(max_cycles=3)")
    theirs.reset(seed=4), ours.reset(seed=4), ours.action_space.seed(0)
    for last in (False, False, True):
        action = ours.action_space.sample()
        (observations, rewards, *_), (shown, reward, terminated, truncated, _) = theirs.step(action), ours.step(action)
        np.testing.assert_equal(shown["members"], observations)
        np.testing.assert_equal(shown["state"], theirs.state())
        assert shown["rewards"] == pytest.approx([rewards[name] for name in sorted(rewards)])
        assert (reward, terminated, truncated) == (pytest.approx(np.mean(list(rewards.values()))), False, last)


def test_masks_hold_and_a_wrong_one_is_named():
    def play(mask):
        return play_episodes(RandomPolicy(specs_from_env(Shifts)), lambda: Shifts(mask=mask), 4)

    assert play([0, 1, 0]) == [(15 + 30) / 2] * 4
    with pytest.raises(TillerError, match=r"action_mask of 'a' has shape \(2,\), but it has 3 choices"):
        play([1, 1])


def test_a_step_cap_truncates_the_team_and_other_options_are_refused():
    assert replayed(with_options(Shifts, EnvOptions(max_episode_steps=1)), 3)["b"] == [(0, 10, 0.5, 1)]
    with pytest.raises(TillerError, match="only max_episode_steps"):
        make_env(with_options(Shifts, EnvOptions(frame_skip=2)))


@pytest.mark.parametrize(
    "name",
    [
        "mpe2.simple_spread_v4",
        "mpe2.simple_spread_v4:parallel_env",
        "mpe2.simple_spread_v4:env",
        "mpe/simple_spread-v4",
    ],
)
def test_a_name_takes_arguments(name):
    assert specs_from_env(name).action == dict.fromkeys(["agent_0", "agent_1", "agent_2"], Discrete(5))
    specs = specs_from_env(f"{name}(N=2, continuous_actions=True)")
    assert specs.action == dict.fromkeys(["agent_0", "agent_1"], Box((5,), 0, 1))
    with pytest.raises(TillerError, match=r"acts for agent_0, agent_1, but .* has agent_0, agent_1, agent_2"):
        require_fit(specs, name)


@pytest.mark.parametrize("name", ["classic/rps-v2", "pettingzoo.classic.rps_v2"])
def test_pettingzoos_games_are_made_without_its_deprecated_modules(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "pettingzoo.classic.rps_v2", None)
    assert specs_from_env(f"{name}(num_actions=5)").action == dict.fromkeys(["player_0", "player_1"], Discrete(5))


def test_a_gymnasium_id_takes_arguments_too():
    assert make_env("Pendulum-v1(g=2.5)").unwrapped.g == 2.5
    assert env_family("Pendulum-v1(g=2.5)") == "classic-control"
    assert isinstance(make_env("gymnasium.envs:CartPole-v1").action_space, gym.spaces.Discrete)
    assert split_arguments("a:b(c=[1, -2], d='(e)')") == ("a:b", {"c": [1, -2], "d": "(e)"})


class Blind(Shifts):
    def show(self):
        return {}, *super().show()[1:]


class Stateless(Shifts):
    state_space, metadata = spaces.Discrete(2), {}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        *((f"mpe2.simple_spread_v4{text}", "Cannot read the arg") for text in ("(3)", "(N=a)", "(N=3", "(N=3, N=3)")),
        ("mpe2.simple_spread_v4(N=print(1))", "Cannot read the arg"),
        ("mpe2.simple_spread_v4(n=3)", "unexpected keyword argument 'n'"),
        ("mpe2.simple_spread_v4(local_ratio=2)", "local_ratio is a proportion"),
        ("mpe2.simple_sprad_v4", "No module named 'mpe2.simple_sprad_v4'"),
        ("mpe2", "has no parallel_env"),
        ("Pendulm", "Did you mean: `Pendulum`"),
        *((game, "take turns.*examples/turns.py") for game in ("classic/go-v6", "pettingzoo.classic.tictactoe_v3")),
        (tictactoe.env, "take turns.*examples/turns.py"),
        ("mpe/simple_sprad-v4", "Did you mean 'mpe/simple_spread-v4'"),
        (lambda: Shifts({}), "possible_agents"),
        (Blind, "no observation for 'a'"),
        (Stateless, r"no state\(\)"),
    ],
)
def test_what_cannot_be_a_team_is_explained(source, message):
    with pytest.raises(TillerError, match=message):
        make_env(source).reset()


def test_a_missing_extra_gives_its_install_line(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mpe2")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [])
    with pytest.raises(TillerError, match=r"pip install '\.\[multiagent\]'"):
        make_env("mpe2.simple_spread_v4")


def test_which_names_import_a_module():
    safe = [
        "",
        "CartPole-v1",
        "CartPole",
        "ALE/Pong-v5",
        "mpe2.simple_tag_v4(num_good=2)",
        "pettingzoo.sisl.pursuit_v4",
    ]
    unsafe = ["mine", "mine.world_v1", "mine:World-v0", "mine:make", "mpe2.simple_v3:env", "mpe2x.simple_v3", "mine ()"]
    assert [name for name in safe + unsafe if imports_module(name)] == unsafe


class Paying(Shifts):
    def __init__(self, payee):
        super().__init__()
        self.payee = payee

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, rewards | {self.payee: 100}, *rest


def test_rewards_that_no_member_can_learn_from_are_reported():
    policy = RandomPolicy(specs_from_env(Shifts))
    with pytest.raises(TillerError, match="rewards to B, which possible_agents lacks"):
        play_episodes(policy, lambda: Paying("B"), 1)
    with pytest.warns(UserWarning, match="'b' was rewarded after it left"):
        play_episodes(policy, lambda: Paying("b"), 1)


@pytest.mark.parametrize(
    ("space", "message"), [(spaces.Box(0, 1, (3,)), r"state has shape \(2,\), but"), ({}, "must be a Gymnasium space")]
)
def test_a_state_that_does_not_fit_is_named(space, message):
    env = Shifts()
    env.state_space, env.state = space, lambda: np.zeros(2)
    with pytest.raises(TillerError, match=message):
        make_env(lambda: env).reset()
