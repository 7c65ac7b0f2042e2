import gymnasium as gym
import pytest

import tiller


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    short = lambda: gym.make("Pendulum-v1", max_episode_steps=5)  # noqa: E731
    return tiller.collect("random", short, episodes=3, to=tmp_path_factory.mktemp("log"))
