import importlib.util
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tiller
from tiller.core import Box, Discrete, MultiDiscrete, Specs, TillerError
from tiller.envs import making, spec_from_space, with_options
from tiller.envs.making import env_family, make_env, require_fit


def needs(module):
    return pytest.mark.skipif(not importlib.util.find_spec(module), reason=f"{module} is not installed")


@pytest.fixture
def no_display(monkeypatch):
    hidden = ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL")
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in hidden})


def test_spaces_become_specs():
    space = spaces.Dict(
        a=spaces.Discrete(3, start=5), b=spaces.MultiDiscrete([2, 3], start=[1, 0]), c=spaces.MultiBinary(2)
    )
    expected = {"a": Discrete(3, 5), "b": MultiDiscrete((2, 3), (1, 0)), "c": Box((2,), 0, 1, "int8")}
    assert spec_from_space(space) == expected
    with pytest.raises(TillerError, match="but not Tuple"):
        spec_from_space(spaces.Tuple([space]))


def test_families():
    ids = ["Pendulum-v1", "Hopper-v5", "dm_control/cartpole-balance-v0", "FrozenLake-v1", gym.Env]
    assert list(map(env_family, ids)) == ["classic-control", "mujoco", "mujoco", None, None]


@pytest.mark.parametrize(
    ("source", "message"),
    [("Pendulm-v1", "Pendulum"), ("absent:Env-v0", "absent"), (gym.Env(), "several copies"), (dict, "gave dict")],
)
def test_what_cannot_be_made_is_explained(source, message):
    with pytest.raises(TillerError, match=message):
        make_env(source)


def test_a_missing_extra_gives_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "dm_control", None)
    with pytest.raises(TillerError, match=r"pip install '\.\[dmc\]'"):
        make_env("dm_control/cartpole-balance-v0")


def test_a_policy_may_know_fewer_actions_but_not_other_ones():
    assert require_fit(Specs(observation=Box((4,)), action=Discrete(1)), "CartPole-v1").action == Discrete(2)
    with pytest.raises(TillerError, match="action is discrete from 1 to 2"):
        require_fit(Specs(observation=Box((4,)), action=Discrete(2, 1)), "CartPole-v1")


@needs("dm_control")
def test_sac_trains_on_deepmind_control(tmp_path):
    run = tiller.train(
        tiller.agents.SACConfig(hidden=(8,), batch_size=4, replay=tiller.core.Replay(warmup_steps=4)),
        env="dm_control/walker-walk-v0",  # One of its observations has no axes.
        env_steps=10,
        env_options=tiller.EnvOptions(max_episode_steps=3),
        out=tmp_path,
        eval_episodes=0,
        progress=False,
    )
    assert (run.metrics[-1]["env_steps"], run.metrics[-1]["updates"]) == (10, 6)
    first, second = tiller.eval(run, episodes=2).returns
    assert first != second == pytest.approx(tiller.eval(run, episodes=1, seed=1).mean_return)


@needs("dm_control")
def test_deepmind_control_draws_or_says_why_not():
    source = with_options("dm_control/cartpole-balance-v0", tiller.EnvOptions(pixels=16))
    try:
        env = make_env(source)
    except TillerError as error:
        assert "cannot draw" in str(error)
    else:
        with env:
            picture = env.reset(seed=0)[0]
        assert picture.shape == (16, 16, 3)
        assert len(np.unique(picture)) > 10


@needs("mujoco")
@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a backend")
def test_a_backend_that_needs_a_display_gives_a_message(no_display):
    os.environ["MUJOCO_GL"] = "glfw"
    making._can_draw.cache_clear()
    with pytest.raises(TillerError, match="cannot draw"):
        make_env("Hopper-v5", render_mode="rgb_array")
    making._can_draw.cache_clear()
