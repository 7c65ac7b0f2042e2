import contextlib

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from tiller.core import Decision, Specs, TillerError
from tiller.envs import Collector, make_vector_env, spec_from_space
from tiller.nn import RandomPolicy

each_mode = pytest.mark.parametrize("mode", list(AutoresetMode))


def counter(length=3, *, terminates=False, mask=None, reward=None, action_space=None):
    """Counts from 0 to `length`, and pays the count reached. At count t only choice t % 3 is legal, and last none."""

    # Local, so that it is pickled by value for a worker process.
    class Counter(gym.Env):
        def __init__(self):
            self.observation_space, self.action_space = spaces.Box(0, 99, (1,)), action_space or spaces.Discrete(3)
            if mask == "observation":
                self.observation_space = spaces.Dict(count=self.observation_space, action_mask=spaces.MultiBinary(3))
            self.steps = 0

        def reset(self, *, seed=None, options=None):
            self.count = 0
            return self.show()

        def show(self):
            count = np.float32([self.count])
            legal = np.int8((np.arange(3) == self.count % 3) & (self.count < length))
            if mask == "observation":
                return {"count": count, "action_mask": legal}, {}
            infos = {"info": legal, "list": legal.tolist(), "tuple": (legal, np.int8([0, 1]))}
            return count, {"action_mask": infos[mask]} if mask else {}

        def step(self, action):
            self.count, self.steps = self.count + 1, self.steps + 1
            (observation, info), ends = self.show(), self.count == length
            return observation, reward or float(self.count), ends and terminates, ends, info

    return Counter


def collector(envs):
    specs = Specs(
        observation=spec_from_space(envs.single_observation_space), action=spec_from_space(envs.single_action_space)
    )
    return Collector(envs, RandomPolicy(specs), 0)


def real_steps(collector, count, lane=0):
    steps = []
    while len(steps) < count:
        if (step := collector.step()).valid[lane]:
            steps.append(step)
    return steps


def transitions(steps):
    return [
        (s.observation[0, 0], s.reward[0], s.next_observation[0, 0], s.terminated[0], s.truncated[0]) for s in steps
    ]


NINE = [(0, 1, 1, False, False), (1, 2, 2, False, False), (2, 3, 3, False, True)] * 3


@each_mode
def test_three_episodes_give_the_same_nine_transitions(mode):
    running = collector(SyncVectorEnv([counter(), counter(2)], autoreset_mode=mode, copy=False))
    assert transitions(real_steps(running, 9)) == NINE
    assert running.finished_returns.count(6) == 3
    assert set(running.finished_returns) == {3, 6}


def test_worker_processes_give_them_too():
    with contextlib.closing(make_vector_env(counter(), 1, processes=True)) as envs:
        assert transitions(real_steps(collector(envs), 9)) == NINE


def test_a_worker_that_dies_at_the_start_is_explained(monkeypatch):
    def die(*_, **__):
        raise ConnectionResetError

    monkeypatch.setattr(gym.vector, "AsyncVectorEnv", die)
    with pytest.raises(TillerError, match="module:Id"):
        make_vector_env("CartPole-v1", 2, processes=True)


@each_mode
def test_termination_wins_when_both_flags_are_set(mode):
    running = collector(SyncVectorEnv([counter(1, terminates=True)], autoreset_mode=mode))
    assert transitions(real_steps(running, 2)) == [(0, 1, 1, True, False)] * 2


@each_mode
@pytest.mark.parametrize("where", ["info", "list", "observation"])
def test_masks_belong_to_their_observations(mode, where):
    envs = SyncVectorEnv([counter(mask=where), counter(2, mask=where)], autoreset_mode=mode)
    steps = real_steps(collector(envs), 6)
    assert [step.action[0] for step in steps] == [0, 1, 2] * 2
    assert [step.action_mask[0].tolist() for step in steps] == np.eye(3).tolist() * 2
    assert [step.next_action_mask[0].tolist() for step in steps] == [[0, 1, 0], [0, 0, 1], [0, 0, 0]] * 2


def test_the_masks_of_a_multi_discrete_action_are_joined():
    envs = make_vector_env(counter(mask="tuple", action_space=spaces.MultiDiscrete([3, 2])), 2)
    assert [step.action[0].tolist() for step in real_steps(collector(envs), 4)] == [[0, 1], [1, 1], [2, 1], [0, 1]]


def test_a_mask_of_the_wrong_size_is_refused_and_one_for_continuous_actions_ignored():
    with pytest.raises(TillerError, match=r"shape \(3,\), but there are 4"):
        collector(make_vector_env(counter(mask="info", action_space=spaces.Discrete(4)), 1))
    envs = make_vector_env(counter(mask="info", action_space=spaces.Box(-1, 1, (1,))), 1)
    assert collector(envs).step().action_mask is None


@each_mode
def test_state_and_reward_start_afresh_with_each_episode(mode):
    class Remembering:
        def initial_state(self, batch):
            return torch.zeros(batch)

        def act(self, step, state, *, explore):
            return Decision(action=state.long() * 0, state=state + 1, extras=torch.stack([state, step.reward], 1))

    running = Collector(SyncVectorEnv([counter(), counter(2)], autoreset_mode=mode), Remembering(), 0)
    assert [step.extras[0].tolist() for step in real_steps(running, 6)] == [[0, 0], [1, 1], [2, 2]] * 2


def test_environments_take_no_step_beyond_the_budget():
    envs = make_vector_env(counter(mask="info"), 3, steps=7)
    running = collector(envs)
    assert [running.step(limit=left).valid.tolist() for left in (7, 4, 1)] == [[1, 1, 1], [1, 1, 1], [1, 0, 0]]
    assert [env.unwrapped.steps for env in envs.envs] == [3, 2, 2]
    assert running.finished_returns == [6]


def test_an_environment_that_writes_to_its_action_does_not_change_the_record():
    def scribbling():
        return gym.wrappers.TransformAction(gym.make("Pendulum-v1"), lambda action: action.fill(9) or action, None)

    assert abs(collector(make_vector_env(scribbling, 1)).step().action.item()) <= 2


def test_values_that_are_not_finite_are_blamed_on_the_environment():
    with pytest.raises(TillerError, match="reward that is not finite"):
        collector(make_vector_env(counter(reward=np.inf), 1)).step()
    broken = gym.wrappers.TransformObservation(counter()(), lambda count: np.where(count, np.nan, count), None)
    with pytest.raises(TillerError, match="observation that is not finite"):
        collector(make_vector_env(lambda: broken, 1)).step()
