"""Mismatches between a policy, its run folder and what it is later given."""

import numpy as np
import pytest
import torch

import tiller
from tiller import TillerError
from tiller.agents import BCConfig
from tiller.core import Box, Discrete, Setup, Specs
from tiller.data import from_steps
from tiller.nn import MLPPolicy


def train(tmp_path, actions=(-0.5, 0.5, 0), data=None, **options):
    data = data or from_steps(np.eye(3), actions, [0, 1, 0], [0, 0, 1])
    return tiller.train(BCConfig(hidden=(4,), batch_size=2), data=data, updates=2, out=tmp_path / "run", **options)


def test_bounds_that_miss_the_environments_are_refused(tmp_path):
    with pytest.raises(TillerError, match="do not overlap"):
        tiller.eval(train(tmp_path, [20.0, 25, 22]), env="Pendulum-v1", episodes=1)


def test_actions_past_the_environments_bounds_are_clipped_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="past those bounds"):
        log = tiller.collect(train(tmp_path, [1.0, 30.25, 9]), "Pendulum-v1", episodes=1, to=tmp_path / "log")
    assert tiller.load_dataset(log).actions.max() == 2


def test_a_manifest_that_lacks_a_key_is_named(tmp_path):
    run = train(tmp_path)
    (run.checkpoints[-1] / "manifest.json").write_text('{"format": 1}')
    with pytest.raises(TillerError, match=r"manifest\.json is damaged"):
        tiller.load_policy(run.checkpoints[-1])


def test_a_malformed_environment_id_is_named(tmp_path):
    with pytest.raises(TillerError, match="a:b:c"):
        train(tmp_path, env="a:b:c")


def test_an_actor_refuses_a_float_image_and_a_short_mask():
    specs = Specs(observation=Box((8, 8, 3), 0, 255, "uint8"), action=Discrete(3))
    actor = tiller.Actor(MLPPolicy(Setup(specs=specs), (4,)))
    with pytest.raises(TillerError, match="uint8"):
        actor(np.full((8, 8, 3), 0.5))
    with pytest.raises(TillerError, match="mask"):
        actor(np.zeros((8, 8, 3), np.uint8), action_mask=[1, 0])


def test_a_column_with_a_large_offset_keeps_its_scale(tmp_path):
    data = from_steps([[1.7e9], [1.7e9 + 100]], [-0.5, 0.5], [0, 1], [0, 1])
    policy = tiller.load_policy(train(tmp_path, data=data))
    assert policy.scale_observation(torch.from_numpy(data.observations)).tolist() == [[-1], [1]]


def test_a_run_records_the_order_of_its_columns(tmp_path):
    (tmp_path / "log.csv").write_text("obs_temp,obs_load,action,reward,terminal\n1,2,0.5,1,1\n")
    assert train(tmp_path, data=tmp_path / "log.csv").config["column_order"]["observation"] == ["obs_temp", "obs_load"]


def test_a_mask_inside_the_observation_holds_in_an_actor_and_in_a_log():
    specs = Specs(observation={"x": Box((1,)), "action_mask": Box((3,))}, action=Discrete(3))
    actor = tiller.Actor(MLPPolicy(Setup(specs=specs), (4,)), explore=True)
    assert {int(actor({"x": [0.0], "action_mask": [0, 1, 0]})) for _ in range(20)} == {1}
    now, then = ({"x": [[0.0]], "action_mask": [mask]} for mask in ([0, 1, 0], [1, 0, 0]))
    data = from_steps(now, [1], [0], [0], [1], next_observations=then)
    assert data.action_masks.tolist() == [[False, True, False], [True, False, False]]


@pytest.mark.parametrize(("preset", "envs"), [(None, 4), ("none", 1)])
def test_naming_one_replay_setting_keeps_the_agents_others(tmp_path, preset, envs):
    config = tiller.agents.DQNConfig(hidden=(4,), replay=tiller.core.Replay(warmup_steps=2))
    run = tiller.train(config, env="CartPole-v1", env_steps=8, out=tmp_path, preset=preset, eval_episodes=0)
    replay = run.config["settings"]["replay"]
    assert (replay["warmup_steps"], replay["envs"], replay["updates_per_step"]) == (2, envs, 0.5 if preset else 0.25)


def test_init_keeps_the_earlier_runs_environment_options(tmp_path):
    options = {"agent": tiller.agents.PPOConfig(envs=1), "env": "CartPole-v1", "env_steps": 4, "eval_episodes": 0}
    first = tiller.train(**options, out=tmp_path / "a", env_options=tiller.EnvOptions(frame_skip=3))
    assert tiller.train(**options, out=tmp_path / "b", init=first).config["env_options"]["frame_skip"] == 3


def test_readings_that_the_environment_could_never_give_are_named(tmp_path, caplog):
    (log := tmp_path / "log.csv").write_text("obs_speed,obs_x,obs_y,action,reward\n7,1,0,0.5,1\n-3,0,1,-0.5,2\n")
    given = {"data": log, "env": "Pendulum-v1", "updates": 1, "eval_episodes": 0, "progress": False}
    tiller.train(tiller.agents.BCConfig(hidden=(4,)), out=tmp_path / "swapped", **given)
    assert "declares at their places: obs_speed." in caplog.text
    caplog.clear()
    columns = tiller.Columns(observation=("obs_x", "obs_y", "obs_speed"))
    tiller.train(tiller.agents.BCConfig(hidden=(4,)), out=tmp_path / "right", columns=columns, **given)
    assert "declares at their places" not in caplog.text
