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
