import json

import gymnasium as gym
import numpy as np
import pytest
import torch
from full_disk import files_limited_to
from gymnasium import spaces

import tiller
from tiller import TillerError
from tiller.cli import main


class Board(gym.Env):
    """Lasts 1 + seed % 3 steps and terminates if the seed is even. At time t, only action 5 + t % 3 is legal."""

    observation_space = spaces.Dict(
        eye=spaces.Box(0, 255, (32, 32, 3), np.uint8), inner=spaces.Dict(time=spaces.Discrete(9, start=-1))
    )
    action_space = spaces.Discrete(3, start=5)

    def __init__(self, fails_at=None):
        self.fails_at, self.number = fails_at, 0

    def reset(self, *, seed=None, options=None):
        self.time, self.number = 0, self.number if seed is None else seed
        return self.show()

    def show(self):
        eye = np.random.default_rng([self.number, self.time]).integers(256, size=(32, 32, 3), dtype=np.uint8)
        return {"eye": eye, "inner": {"time": self.time}}, {"action_mask": np.arange(3) == self.time % 3}

    def step(self, action):
        if self.number == self.fails_at:
            raise RuntimeError("the simulator broke")
        self.time += 1
        (observation, info), ends = self.show(), self.time > self.number % 3
        return observation, float(action), ends and self.number % 2 == 0, ends, info


@pytest.fixture
def minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import minari

    return minari


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tiller.train(
        tiller.agents.SACConfig(hidden=(8,), batch_size=4),
        env="Pendulum-v1",
        env_steps=4,
        env_options=tiller.EnvOptions(frame_stack=2, max_episode_steps=5),
        out=tmp_path_factory.mktemp("run"),
        eval_episodes=0,
        progress=False,
    )


def test_minari_opens_the_commands_output_and_the_episodes_replay(minari, tmp_path, capsys):
    to = tmp_path / "ours" / "pole-v0"
    main(["collect", "random", "--env", "CartPole-v1", "--episodes", "34", "--seed", "7", "--to", str(to), "--json"])
    printed, dataset = json.loads(capsys.readouterr().out), minari.load_dataset("ours/pole-v0")
    assert list(minari.list_local_datasets()) == ["ours/pole-v0"]
    assert (dataset.total_episodes, dataset.total_steps) == (34, printed["steps"])
    env = dataset.recover_environment()
    assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
    for number, episode in enumerate(dataset.iterate_episodes()):
        first = env.reset(seed=7 + number)[0]
        observations, rewards, terminations, truncations, _ = zip(*map(env.step, episode.actions), strict=True)
        np.testing.assert_array_equal(episode.observations, [first, *observations])
        np.testing.assert_array_equal(episode.rewards, rewards)
        np.testing.assert_array_equal([episode.terminations, episode.truncations], [terminations, truncations])
        assert printed["returns"][number] == sum(rewards)


def test_dicts_images_a_discrete_start_and_masks(minari, tmp_path):
    log = tiller.collect("random", Board, episodes=3, to=tmp_path / "board-v0")
    dataset, data = minari.load_dataset("board-v0"), tiller.load_dataset(log)
    assert (dataset.observation_space, dataset.action_space) == (Board.observation_space, Board.action_space)
    assert [episode.actions.tolist() for episode in dataset] == [[5], [5, 6], [5, 6, 7]]
    assert dataset[1].infos["action_mask"].tolist() == np.eye(3).tolist()
    np.testing.assert_array_equal(dataset[2].observations["eye"][0], Board().reset(seed=2)[0]["eye"])
    assert data.observations["inner"]["time"].tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 3]
    assert data.action_masks.argmax(1).tolist() == [0, 1, 0, 1, 2, 0, 1, 2, 0]
    assert data.terminated.tolist() == [True, False, True]
    assert data.returns.tolist() == log.returns == [5, 11, 18]


def test_a_run_brings_its_environment_and_options_and_scores_as_in_eval(run, tmp_path):
    log = tiller.collect(run, episodes=2, to=tmp_path / "log", seed=3)
    assert tiller.load_dataset(log).observations.shape == (12, 2, 3)
    assert log.returns == pytest.approx(tiller.eval(run, episodes=2, seed=3).returns)


def test_exploring_differs_from_the_best_actions_and_repeats_by_seed(run, tmp_path):
    before = torch.get_rng_state()
    best, noisy, again = (
        tiller.collect(run, episodes=2, to=tmp_path / str(i), explore=i > 0).returns for i in range(3)
    )
    assert best != noisy == again
    assert torch.equal(before, torch.get_rng_state())


def test_a_policy_collects_and_its_log_trains(run, tmp_path):
    env = tiller.envs.with_options("Pendulum-v1", tiller.EnvOptions(frame_stack=2, max_episode_steps=3))
    log = tiller.collect(tiller.load_policy(run), env, episodes=2, to=tmp_path / "log")
    config = tiller.agents.BCConfig(hidden=(8,))
    clone = tiller.train(config, data=log, updates=1, out=tmp_path / "bc", progress=False)
    assert tiller.load_policy(clone).specs.action == tiller.core.Box((1,), -2, 2)


def test_a_used_folder_is_refused_and_an_empty_one_taken(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(TillerError, match="already in use"):
        tiller.collect("random", Board, episodes=1, to=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["empty"]
    assert tiller.load_dataset(tiller.collect("random", Board, episodes=1, to=tmp_path / "empty")).steps == 1


def test_a_failure_after_some_episodes_leaves_nothing(tmp_path):
    with pytest.raises(RuntimeError, match="simulator broke"):
        tiller.collect("random", lambda: Board(fails_at=4), episodes=6, to=tmp_path / "log")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"env": None}, "--env"), ({"episodes": 0}, "at least 1"), ({"seed": -1}, "negative")],
)
def test_refusals(tmp_path, arguments, message):
    with pytest.raises(TillerError, match=message):
        tiller.collect("random", **{"env": Board, "episodes": 1, "to": tmp_path / "log"} | arguments)


@pytest.mark.parametrize("room", [100, 5_000, 20_000])
def test_a_full_disk_names_the_dataset_and_leaves_nothing(tmp_path, room):
    with pytest.raises(OSError) as failure, files_limited_to(room):
        tiller.collect("random", "Pendulum-v1", episodes=4, to=tmp_path / "log-v0")
    assert failure.value.filename == str(tmp_path / "log-v0") and not list(tmp_path.iterdir())
