import dataclasses

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from safetensors.torch import load_file

import tiller
from tiller import EnvOptions, TillerError, agents
from tiller.cli import main
from tiller.core import Replay

TINY = {"hidden": (8,), "batch_size": 4}
SMALL_TRANSFORMER = {"width": 8, "layers": 1, "context": 2, "batch_size": 4}


class Walk(gym.Env):
    """Pays 1 a step for three steps, and fails on an illegal action. Every copy adds its actions to `taken`."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Discrete(3, start=5)

    def __init__(self, taken=None):
        self.taken = [] if taken is None else taken

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {"action_mask": np.arange(3) != 0}

    def step(self, action):
        assert action in {5, 6, 7} - {5 + self.time}
        self.taken.append(action)
        self.time += 1
        mask = (np.arange(3) != self.time) & (self.time < 3)
        return np.float32([self.time]), 1.0, self.time == 3, False, {"action_mask": mask}


@pytest.fixture
def train(tmp_path):
    def train(config, **arguments):
        out = tmp_path / f"run{len(list(tmp_path.iterdir()))}"
        return tiller.train(config, **{"out": out, "eval_episodes": 0, "progress": False} | arguments)

    return train


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tiller.collect("random", Walk, episodes=4, to=tmp_path_factory.mktemp("log"))


@pytest.mark.parametrize("budget", [2, 11])
@pytest.mark.parametrize(
    "config",
    [
        agents.DQNConfig(**TINY, replay=Replay(envs=3, warmup_steps=1)),
        agents.SACConfig(**TINY, replay=Replay(envs=3, warmup_steps=1, priority=0.6)),
        agents.PPOConfig(**TINY, envs=3, length=2, epochs=1),
    ],
)
def test_the_budget_is_met_exactly_and_with_legal_actions(train, config, budget):
    taken = []
    run = train(config, env=lambda: Walk(taken), env_steps=budget)
    assert len(taken) == run.metrics[-1]["env_steps"] == budget
    assert {row["collected_return"] for row in run.metrics if "collected_return" in row} == (
        {3} if budget > 9 else set()
    )


@pytest.mark.parametrize(
    ("replay", "updates"),
    [
        ({"warmup_steps": 3}, [0, 0, 0, 1, 2, 3, 4, 5]),
        ({"warmup_steps": 0, "updates_per_step": 0.4}, [0, 0, 1, 1, 2, 2, 2, 3]),
        ({"warmup_steps": 1, "updates_per_step": 2, "update_every": 3}, [0, 0, 0, 6, 6, 6, 12, 14]),
        ({"warmup_steps": 4, "envs": 3}, [0, 2, 4]),
        ({"warmup_steps": 1000}, [0, 0, 0, 0, 1, 2, 3, 4]),
    ],
)
def test_pacing(train, replay, updates):
    run = train(agents.DQNConfig(**TINY, replay=Replay(**{"updates_per_step": 1} | replay)), env=Walk, env_steps=8)
    assert [row["updates"] for row in run.metrics] == updates


@pytest.mark.parametrize(("updates", "random_steps"), [(None, 4), (2, 0)])
def test_only_an_untrained_policy_warms_up_at_random(train, log, monkeypatch, updates, random_steps):
    calls, act = [], tiller.nn.RandomPolicy.act
    monkeypatch.setattr(tiller.nn.RandomPolicy, "act", lambda *given, **named: calls.append(1) or act(*given, **named))
    train(agents.SACConfig(**TINY, replay=Replay(warmup_steps=4)), env=Walk, env_steps=6, data=log, updates=updates)
    assert len(calls) == random_steps


@pytest.mark.parametrize("config", [agents.CQLConfig(**TINY), agents.ODTConfig(**SMALL_TRANSFORMER)])
def test_fine_tuning_spends_both_budgets(train, log, config):
    config = dataclasses.replace(config, replay=Replay(warmup_steps=0, envs=2, updates_per_step=1, update_every=1))
    run = train(config, data=log, updates=3, env=Walk, env_steps=7)
    assert [(row["updates"], row["env_steps"]) for row in run.metrics] == [
        *[(1, 0), (2, 0), (3, 0)],
        *[(5, 2), (7, 4), (9, 6), (10, 7)],
    ]


def test_a_seed_repeats_a_run_whether_or_not_the_replay_is_memory_mapped(train):
    def weights(seed, mapped):
        config = agents.SACConfig(**TINY, replay=Replay(warmup_steps=2, envs=2, memory_mapped=mapped))
        run = train(config, env="Pendulum-v1", env_steps=6, seed=seed)
        assert (run.path / "replay").exists() == mapped
        return torch.nn.utils.parameters_to_vector(tiller.load_policy(run).parameters())

    assert torch.equal(first := weights(0, False), weights(0, True))
    assert not torch.equal(first, weights(1, False))


def test_eval_repeats_the_runs_options(train):
    options = EnvOptions(frame_skip=2, frame_stack=2, max_episode_steps=2)
    run = train(agents.DQNConfig(**TINY), env="CartPole-v1", env_steps=2, env_options=options)
    assert tiller.eval(run, episodes=2).returns == [4, 4]


def test_init_inherits_settings_and_weights_and_restarts_schedules(train):
    earlier = train(
        agents.DQNConfig(**TINY, gamma=0.5, replay=Replay(warmup_steps=0, updates_per_step=1)), env=Walk, env_steps=6
    )
    later = train(agents.DQNConfig(learning_rate=1e-12), env=Walk, env_steps=2, init=earlier, seed=1)
    assert later.config["settings"] == earlier.config["settings"] | {"learning_rate": 1e-12}
    torch.testing.assert_close(tiller.load_policy(later).state_dict(), tiller.load_policy(earlier).state_dict())
    counts = [
        [
            int(tensor)
            for name, tensor in load_file(run.checkpoints[-1] / "agent.safetensors").items()
            if "scheduler.steps" in name
        ]
        for run in (earlier, later)
    ]
    assert counts == [[6], [2]]
    with pytest.raises(TillerError, match="needs a run of sac"):
        train(agents.SACConfig(), env=Walk, env_steps=2, init=earlier)
    with pytest.raises(TillerError, match="The policy's observation"):
        train(agents.DQNConfig(), env="CartPole-v1", env_steps=2, init=earlier)


def test_keyword_arguments_win_over_the_environments_preset(train):
    preset, default = agents.SACConfig.presets["classic-control"], agents.SACConfig()
    assert preset["tau"] != default.tau
    config = agents.SACConfig(**TINY, tau=default.tau)
    chosen, plain = (train(config, env="Pendulum-v1", env_steps=1, preset=name).config for name in (None, "none"))
    assert (chosen["preset"], plain["preset"]) == ("classic-control", "none")
    assert chosen["settings"]["tau"] == default.tau
    assert chosen["settings"]["learning_rate"] == preset["learning_rate"] != plain["settings"]["learning_rate"]


def test_the_command_prints_the_preset_and_flags_win_over_it(tmp_path, capsys):
    flags = "--env CartPole-v1 --env-steps 2 --eval-episodes 0 --agent.hidden 8 --agent.replay.warmup-steps 1"
    main(["train", "dqn", *flags.split(), "--out", str(tmp_path)])
    assert "with the preset classic-control" in capsys.readouterr().err
    settings, preset = tiller.Run(tmp_path).config["settings"], agents.DQNConfig.presets["classic-control"]
    assert (settings["hidden"], settings["replay"]["warmup_steps"]) == ([8], 1)
    assert (settings["n_step"], settings["replay"]["envs"]) == (preset["n_step"], preset["replay"]["envs"])


@pytest.mark.parametrize(
    ("config", "arguments", "message"),
    [
        (agents.PPOConfig(**TINY), {"updates": 1}, "only from its own fresh steps"),
        (agents.PPOConfig(**TINY), {"env_steps": 1}, "only from its own fresh steps"),
        (agents.BCConfig(**TINY), {"env_steps": 1}, "only from logs"),
        (agents.SACConfig(**TINY), {"env_steps": 1, "env": None}, "needs an environment"),
        (agents.SACConfig(**TINY), {"updates": 1, "data": None}, "needs logs"),
        (agents.TD3Config(**TINY), {"env_steps": 1}, "needs continuous actions"),
        (agents.ODTConfig(**SMALL_TRANSFORMER), {"env_steps": 1, "data": None}, "starts from logs"),
        (agents.ODTConfig(**SMALL_TRANSFORMER, replay=Replay(priority=1)), {"env_steps": 1}, "no TD errors"),
        (agents.DQNConfig(**TINY, replay=Replay(capacity=3, envs=2)), {"env_steps": 1}, "capacity of at least 4"),
    ],
)
def test_what_an_agent_cannot_use_is_refused_before_a_folder_is_made(train, log, tmp_path, config, arguments, message):
    with pytest.raises(TillerError, match=message):
        train(config, **{"env": Walk, "data": log} | arguments)
    assert not list(tmp_path.iterdir())
