import functools
import operator

import gymnasium as gym
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces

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


class Strict(gym.Env):
    """Takes only actions that its space contains, and keeps them."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space, taken, info=None):
        self.action_space, self.taken, self.info = action_space, taken, info or {}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(1, np.float32), dict(self.info)

    def step(self, action):
        assert self.action_space.contains(action)
        self.taken.append(action)
        self.time += 1
        return np.ones(1, np.float32), 0.0, False, self.time == 5, dict(self.info)


GEAR = spaces.Discrete(3, start=4)
SPACES = {
    "grid": spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [-1, 0]]),
    "lamps": spaces.MultiBinary((2, 3)),
    "small": spaces.MultiDiscrete([2, 3], np.uint8),
    "whole": spaces.Box(-2, 3, (2, 2), np.int64),
    "one": spaces.Dict(gear=GEAR),
    "choices": spaces.Dict([("z", GEAR), ("a", spaces.Tuple([spaces.MultiBinary(2), spaces.Discrete(2)]))]),
    "boxes": spaces.Tuple([spaces.Box(at, at + 0.1, (), np.float64) for at in range(11)] + [spaces.Box(0, 1, (2, 2))]),
}


@pytest.mark.parametrize("name", SPACES)
def test_every_action_is_in_the_declared_space_from_training_to_a_clone_of_collected_logs(name, tmp_path):
    import minari

    space, taken = SPACES[name], []
    env = functools.partial(Strict, space, taken)
    config, options = tiller.agents.PPOConfig(hidden=(4,), envs=2), tiller.EnvOptions(max_episode_steps=4)
    run = tiller.train(config, env=env, env_steps=8, eval_episodes=0, env_options=options, out=tmp_path / "run")
    assert space.contains(tiller.Actor(tiller.load_policy(run), explore=True)([1.0]))

    taken.clear()
    log = tiller.collect(run, env, episodes=1, explore=True, to=tmp_path / "log-v0")
    theirs = minari.MinariDataset(tmp_path / "log-v0" / "data")
    assert theirs.action_space == space or name == "small"  # Minari 0.5 reads every MultiDiscrete as int64.
    for time, action in enumerate(taken):
        np.testing.assert_equal(optree.tree_map(operator.itemgetter(time), theirs[0].actions), action)

    tiller.convert(log, to=tmp_path / "log.parquet")
    clone = tiller.train(
        tiller.agents.BCConfig(hidden=(4,)), data=tmp_path / "log.parquet", updates=1, out=tmp_path / "bc"
    )
    assert space.contains(tiller.Actor(tiller.load_policy(clone))([1.0]))
    assert tiller.eval(clone, env=env, episodes=1).returns == [0]
    tiller.train(tiller.agents.BCConfig(hidden=(4,)), data=log, env=env, updates=1, eval_episodes=1, out=tmp_path / "b")


def test_nested_actions_in_a_log_are_flat_in_the_order_of_sorted_keys(tmp_path):
    taken = []
    log = tiller.collect("random", lambda: Strict(SPACES["choices"], taken), episodes=1, to=tmp_path)
    assert tiller.load_dataset(log).actions.tolist() == [[*each["a"][0], each["a"][1], each["z"]] for each in taken]


def test_a_mask_is_nested_as_the_action_is(tmp_path):
    space, taken = spaces.Dict([("z", GEAR), ("a", spaces.Tuple([GEAR, spaces.Discrete(2)]))]), []
    mask = {"z": np.int8([0, 0, 1]), "a": (np.int8([1, 0, 0]), np.int8([0, 1]))}
    run = train_ppo(lambda: Strict(space, taken, {"action_mask": mask}), tmp_path / "run")
    taken.append(tiller.Actor(tiller.load_policy(run))([1.0], action_mask=mask))
    assert len(taken) > 64 and all(action == {"z": 6, "a": (4, 1)} for action in taken)
    with pytest.raises(tiller.TillerError, match="must have the keys"):
        tiller.eval(run, env=lambda: Strict(space, [], {"action_mask": np.ones(8)}))
    renamed = spaces.Dict(y=GEAR, a=space["a"])
    with pytest.raises(tiller.TillerError, match=r"action is Dict\(a: .*z: Discrete\), but .*y: Discrete"):
        tiller.eval(run, env=lambda: Strict(renamed, []))


def test_bounds_that_float32_cannot_hold_are_not_passed():
    space = spaces.Box(-0.1, 0.1, (2,), np.float64)
    scaler = tiller.nn.ActionScaler(tiller.envs.spec_from_space(space))
    assert space.contains(scaler.inverse(torch.tensor([-1.0, 1.0])).numpy())


class Reaching(gym.Env):
    """An episode lasts one step more than its seed. It is on target at its first step, and at every third."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def __init__(self, key):
        self.key = key

    def reset(self, *, seed=None, options=None):
        self.time, self.length = 0, (seed or 0) % 40 + 1
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(1, np.float32), 0.0, False, self.time == self.length, {self.key: float(self.time % 3 == 1)}


@pytest.mark.parametrize(("key", "rate"), [("is_success", 14 / 40), ("success", 14 / 40), ("distance", None)])
def test_the_success_rate_goes_by_each_episodes_last_step(key, rate, tmp_path):
    env, config = functools.partial(Reaching, key), tiller.agents.PPOConfig(hidden=(4,), envs=1)
    run = tiller.train(config, env=env, env_steps=2, eval_episodes=40, eval_every=2, out=tmp_path)
    assert tiller.eval(run, env=env, episodes=40).success_rate == run.metrics[-1].get("success_rate") == rate
