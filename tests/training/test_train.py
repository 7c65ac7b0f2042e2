import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tiller
from tiller.agents import BCConfig, DTConfig, IQLConfig
from tiller.core import NonFiniteError, Update
from tiller.data import from_steps

SMALL = {
    "bc": BCConfig(hidden=(8,), batch_size=8),
    "iql": IQLConfig(hidden=(8,), batch_size=8),
    "dt": DTConfig(width=8, layers=1, context=2, batch_size=4),
}
DATA = from_steps([[90.0], [110.0]], [-0.5, 0.5], [0, 1], [0, 1])
each_agent = pytest.mark.parametrize("config", SMALL.values(), ids=SMALL)


@pytest.fixture
def train(tmp_path):
    def train(config=SMALL["bc"], data=DATA, updates=2, out="run", **more):
        return tiller.train(config, data=data, updates=updates, out=tmp_path / out, precision="fp32", **more)

    return train


@dataclasses.dataclass(frozen=True)
class Counting:
    """Cloning that reports the number of each update, and whose loss is NaN from update `breaks_at`."""

    breaks_at: int = 10**9

    def build(self, setup):
        agent = SMALL["bc"].build(setup)
        learn, numbers = agent.update, iter(range(1, 10**9))

        def update(batch):
            if (number := next(numbers)) >= self.breaks_at:
                batch = dataclasses.replace(batch, observation=batch.observation * torch.nan)
            return Update(metrics=learn(batch).metrics | {"number": torch.tensor(float(number))})

        agent.update = update
        return agent


class Gears(gym.Env):
    """One choice of 5, 6 or 7, of which 7 pays."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert action in (5, 6, 7)
        return np.zeros(1, np.float32), float(action == 7), True, False, {}


def test_a_budget_that_no_interval_divides_is_met_exactly(train):
    run = train(Counting(), updates=101, checkpoint_every=40)
    first, last = run.metrics[0], run.metrics[-1]
    assert (first["updates"], first["number"], last["updates"], last["number"]) == (1, 1, 101, 101)
    assert [(row["updates"], row["number"]) for row in run.metrics[1:3]] == [(2, 2), (4, 3.5)]
    assert [int(path.name) for path in run.checkpoints] == [40, 80, 101]


def test_a_non_finite_loss_stops_the_run_and_the_last_good_checkpoint_loads(train, tmp_path, caplog):
    with pytest.raises(NonFiniteError, match=r"update 6\b.*loss.*last good checkpoint"):
        train(Counting(breaks_at=6), updates=20, checkpoint_every=2)
    run = tiller.Run(tmp_path / "run")
    assert int(run.checkpoints[-1].name) == 4 and run.metrics[-1]["updates"] == 5
    assert np.isfinite(tiller.Actor(tiller.load_policy(run, agent=Counting))([100.0])).all()
    assert "had finished" in caplog.text


def test_a_seed_fixes_the_run_and_the_callers_generator_is_left_alone(train):
    before = torch.get_rng_state()
    runs = [train(seed=seed, out=out) for out, seed in (("a", 1), ("b", 1), ("c", 2))]
    a, b, c = (load_file(run.checkpoints[-1] / "policy.safetensors") for run in runs)
    assert all(torch.equal(a[key], b[key]) for key in a) and not all(torch.equal(a[key], c[key]) for key in a)
    assert torch.equal(torch.get_rng_state(), before)


def test_cloning_learns_without_an_environment(train):
    actor = tiller.Actor(tiller.load_policy(train(BCConfig(hidden=(8,), batch_size=8, learning_rate=0.1), updates=80)))
    assert [actor([90.0])[0], actor([110.0])[0]] == pytest.approx([-0.5, 0.5], abs=0.05)


def test_discrete_actions_keep_their_start(train):
    data = from_steps(np.zeros((3, 1)), [5, 6, 7], [0, 0, 1], [1, 1, 1])
    config = BCConfig(hidden=(8,), batch_size=8, learning_rate=0.1, best_fraction=0.3)
    run = train(config, data, updates=10, env=Gears, eval_episodes=2)
    assert [row["step"] for row in run.metrics if "mean_return" in row] == [2, 4, 6, 8, 10]
    assert tiller.eval(run, env=Gears, episodes=2).returns == [1, 1]


def test_the_environments_action_count_wins_and_no_guess_is_reported(train, caplog):
    run = train(data=from_steps(np.zeros((3, 1)), [5, 6, 6], [0, 0, 1], [1, 1, 1]), env=Gears, eval_episodes=0)
    assert tiller.load_policy(run).specs.action.n == 3 and "taken to be" not in caplog.text


@each_agent
def test_a_loaded_policy_scales_as_the_logs_did_and_a_constant_stays_put(train, config):
    data = from_steps([[90.0, 7], [110.0, 7]], [[0.3, 0], [0.3, 1]], [0, 1], [0, 1])
    policy, seen = tiller.load_policy(train(config, data)), []
    policy.scale_observation.register_forward_hook(lambda module, raw, scaled: seen.append(scaled.view(-1, 2)[0]))
    actor = tiller.Actor(policy)
    actions = [actor([110.0, 8.0])[0] for _ in range(50)]
    assert torch.stack(seen).tolist() == [[1, 1]] * 50
    assert actions == [np.float32(0.3)] * 50


@each_agent
def test_float64_fortran_order_and_images_train_in_any_key_order(train, config):
    random = np.random.default_rng(0)
    observations = {
        "z": np.asfortranarray(random.normal(size=(4, 2))),
        "eye": random.integers(0, 256, (4, 8, 8, 3), "u1"),
    }
    data = from_steps(observations, np.asfortranarray(random.normal(size=(4, 2))), [0, 1, 2, 3], [0, 1, 0, 1])
    assert data.observations["eye"].dtype == np.uint8
    policy = tiller.load_policy(train(config, data, threads=1))
    one, other = (
        tiller.Actor(policy)({key: observations[key][0] for key in keys}) for keys in (["z", "eye"], ["eye", "z"])
    )
    assert np.isfinite(one).all() and one.tolist() == other.tolist()
