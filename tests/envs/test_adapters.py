import gymnasium as gym
import numpy as np
import pytest

import tiller


class OneLegalAction(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def action_masks(self):
        return [action == self.time % 4 for action in range(4)]

    def step(self, action):
        legal, self.time = self.action_masks()[action], self.time + 1
        return np.zeros(1, np.float32), float(legal), False, self.time == 8, {}


def test_an_action_masks_method_is_obeyed_and_actor_misses_the_mask(tmp_path):
    log = tiller.collect("random", OneLegalAction, episodes=4, to=tmp_path / "log", explore=True)
    assert log.returns == [8] * 4
    run = tiller.train(tiller.agents.BCConfig(hidden=(4,)), data=log, updates=1, out=tmp_path / "run", progress=False)
    assert tiller.eval(run, env=OneLegalAction, episodes=2).mean_return == 8
    actor = tiller.Actor(tiller.load_policy(run))
    assert actor([0.0], action_mask=[0, 0, 1, 0]) == 2
    with pytest.warns(UserWarning, match="learned with masks"):
        actor([0.0])


def train_ppo(env, out):
    config = tiller.agents.PPOConfig(hidden=(4,))
    return tiller.train(config, env=env, env_steps=64, eval_episodes=1, out=out, progress=False)


def test_a_tuple_of_observations_serves_training_and_actor(tmp_path):
    actor, env = tiller.Actor(tiller.load_policy(train_ppo("Blackjack-v1", tmp_path / "run"))), gym.make("Blackjack-v1")
    observation = env.reset(seed=3)[0]
    assert env.action_space.contains(actor(observation))
    log = tiller.load_dataset(tiller.collect("random", "Blackjack-v1", episodes=1, seed=3, to=tmp_path / "log"))
    assert tuple(log.observations[key][0] for key in "012") == observation


class Switches(gym.Env):
    observation_space = gym.spaces.Dict(level=gym.spaces.Box(0, 1, (1,)), mission=gym.spaces.Text(9))
    action_space = gym.spaces.MultiBinary(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"level": np.ones(1, np.float32), "mission": "fill"}, {}

    def step(self, action):
        assert self.action_space.contains(action) and action.dtype == np.int8
        return self.reset()[0], float(action.sum()), True, False, {}


def test_text_is_left_out_and_binary_actions_are_in_their_space(tmp_path):
    with pytest.warns(UserWarning, match=r"left out: observation\.mission"):
        policy = tiller.load_policy(train_ppo(Switches, tmp_path))
    assert list(policy.specs.observation) == ["level"]
    assert Switches.action_space.contains(tiller.Actor(policy)(Switches().reset()[0]))
