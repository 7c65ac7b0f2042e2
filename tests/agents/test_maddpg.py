import dataclasses
import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from mpe2 import simple_adversary_v3
from pettingzoo import ParallelEnv

import tiller
from tiller import nn, optim
from tiller.agents import CONFIGS, MADDPGConfig
from tiller.cli import main
from tiller.core import Replay, Setup, Status, Step, TillerError, team_members
from tiller.core.trees import map_tree
from tiller.data import ReplaySampler
from tiller.envs import Collector, make_vector_env, specs_from_env

VECTOR, TORQUE, CHOICE = spaces.Box(-1, 1, (2,)), spaces.Box(2, 6, (2,)), spaces.Discrete(3, start=5)
CAMERA = spaces.Dict(picture=spaces.Box(0, 255, (8, 8, 1), np.uint8), action_mask=spaces.MultiBinary(3))
MIXED = {
    "red_0": (VECTOR, CHOICE),
    "red_1": (VECTOR, CHOICE),
    "blue_0": (VECTOR, CHOICE),
    "arm": (spaces.Discrete(4, start=2), TORQUE),
    "panel": (VECTOR, spaces.MultiDiscrete([2, 3], start=[1, 5])),
    "scout": (CAMERA, CHOICE),
}
PAIR = {"a": (VECTOR, CHOICE), "b": (VECTOR, CHOICE)}
TINY = {"hidden": (8,), "batch_size": 64, "n_step": 1, "replay": Replay(envs=2, warmup_steps=8, updates_per_step=0.25)}
QUIET = {"eval_episodes": 0, "checkpoint_every": 10**6, "threads": 1, "progress": False}
DRAWS = 16_000


class World(ParallelEnv):
    """Noise, cut after 5 steps. The last member listed terminates at step 2. Taking a masked action is an error."""

    def __init__(self, members=MIXED, state=None):
        self.members, self.possible_agents, self.state_space = members, list(members), state

    def observation_space(self, agent):
        return self.members[agent][0]

    def action_space(self, agent):
        return self.members[agent][1]

    def state(self):
        return self.state_space.sample()

    def reset(self, seed=None, options=None):
        self.time, self.agents, self.random = 0, list(self.members), np.random.default_rng(seed or 0)
        return self.show()

    def show(self):
        observations, infos, self.illegal = {}, {}, {}
        for name in self.agents:
            self.observation_space(name).seed(int(self.random.integers(1000)))
            observations[name], infos[name] = self.observation_space(name).sample(), {}
            if (space := self.action_space(name)) is not TORQUE:
                sizes = getattr(space, "nvec", [3])
                self.illegal[name] = illegal = self.random.integers(sizes)
                masks = tuple(np.int8(np.arange(size) != index) for size, index in zip(sizes, illegal, strict=True))
                holder = observations if isinstance(observations[name], dict) else infos
                holder[name]["action_mask"] = masks if len(masks) > 1 else masks[0]
        return observations, infos

    def step(self, actions):
        assert set(actions) == set(self.agents)
        for name, action in actions.items():
            assert self.action_space(name).contains(action)
            assert name not in self.illegal or (action - self.action_space(name).start != self.illegal[name]).all()
        self.time += 1
        (observations, infos), rewards = self.show(), {name: self.random.random() for name in actions}
        terminated = {name: self.time == 2 and name == self.possible_agents[-1] for name in actions}
        self.agents = [name for name in self.agents if self.time < 5 and not terminated[name]]
        return observations, rewards, terminated, dict.fromkeys(actions, self.time == 5), infos


def build(members=MIXED, state=None, **changes):
    """An agent, and a batch of random play."""
    torch.manual_seed(0)
    env = functools.partial(World, members, state)
    specs = specs_from_env(env)
    agent = MADDPGConfig(**TINY | changes).build(Setup(specs=specs, env_steps=1000))
    request = dataclasses.replace(agent.sampling, replay=Replay(capacity=40, envs=2))
    sampler, collector = (
        ReplaySampler(specs, request, seed=0),
        Collector(make_vector_env(env, 2), nn.RandomPolicy(specs), 0),
    )
    for _ in range(5):
        sampler.add(collector.step())
    return agent, sampler.sample()


def values(agent, observation, action):
    return agent.critic(agent.policy.view(observation), agent.policy.scale_actions(action))[0]


def with_member(observation, name, own):
    return observation | {"members": observation["members"] | {name: own}}


@torch.no_grad()
def make_constant(net, *outputs):
    net.layers[-1].weight.zero_()
    net.layers[-1].bias.copy_(torch.tensor(outputs).view_as(net.layers[-1].bias))


def test_targets_and_the_loss_by_hand():
    agent, batch = build(PAIR, critics=2, gamma=0.5)
    for net, outputs in zip(agent.target_critic.cohorts[0].nets, [(4, 30), (6, 20)], strict=True):
        make_constant(net, *outputs)
    for net in agent.critic.cohorts[0].nets:
        make_constant(net, 1, 2)
    batch = dataclasses.replace(batch, reward=torch.tensor([1.0, 3.0]).expand(64, 2))
    acted, last = batch.observation["status"][:, 1] == Status.ACTING, batch.terminated[:, 1]
    assert 0 < last.sum() < acted.sum() < 64
    target = agent.target(batch)
    assert target[:, 0].tolist() == [1 + 0.5 * 4] * 64  # At the time limit too.
    assert target[acted, 1].tolist() == torch.where(last, 3, 3 + 0.5 * 20)[acted].tolist()
    update, share = agent.update(batch), last.sum() / acted.sum()
    assert update.metrics["critic_loss"] == pytest.approx(2 * (2**2 + share * 1**2 + (1 - share) * 11**2))
    assert update.errors.tolist() == torch.where(last, 1.5, torch.where(acted, 6.5, 2.0)).tolist()


def test_a_target_takes_the_best_legal_action_of_the_target_actors():
    agent, batch = build(PAIR)
    make_constant(agent.target_policy.actors[0].net, 9, 2, 4, 1, 5, 3)
    masks = {"a": torch.tensor([0, 1, 1]).expand(64, 3), "b": torch.ones(64, 3)}
    reached = batch.next_observation | {"action_masks": masks}
    expected = values(agent, reached, {"a": torch.full((64,), 7), "b": torch.full((64,), 6)})
    target = agent.target(dataclasses.replace(batch, next_observation=reached))
    torch.testing.assert_close(target, batch.reward + batch.discount * expected)


def test_a_member_that_has_left_has_no_loss_and_no_effect():
    agent, batch = build(PAIR)
    gone = batch.observation["status"][:, 1] != Status.ACTING
    batch = map_tree(lambda leaf: leaf[gone], batch)
    other = (
        with_member(batch.observation, "b", torch.ones(len(batch.reward), 2)),
        batch.action | {"b": batch.action["a"]},
    )
    assert torch.equal(values(agent, batch.observation, batch.action)[:, 0], values(agent, *other)[:, 0])
    weights = [*agent.policy.parameters(), *agent.critic.parameters()]
    before = [weight.detach().clone() for weight in weights]
    agent.update(batch)
    for old, new in zip(before, weights, strict=True):
        assert not torch.equal(old[0], new[0])
        assert torch.equal(old[1], new[1])


@pytest.mark.parametrize(
    ("state", "central", "seen"),
    [(None, True, {"observation", "action"}), (VECTOR, True, {"state", "action"}), (VECTOR, False, set())],
)
def test_what_a_critic_sees_of_the_others(state, central, seen):
    agent, batch = build(PAIR, state, central=central)
    observation, action = batch.observation, batch.action
    changed = {
        "observation": (with_member(observation, "b", -observation["members"]["b"]), action),
        "action": (observation, action | {"b": 5 + (action["b"] + 2) % 3}),
        "state": (observation | {"state": torch.zeros(64, 2)}, action),
    }
    usual = values(agent, observation, action)[:, 0]
    assert {part for part in changed if not torch.equal(values(agent, *changed[part])[:, 0], usual)} == seen


def test_each_member_is_judged_with_only_its_own_action_changed():
    agent, batch = build()
    others = map_tree(lambda action: action.roll(1, 0), batch.action)
    scale = agent.policy.scale_actions
    judged = agent.critic.judge(agent.policy.view(batch.observation), scale(batch.action), scale(others))
    for i, name in enumerate(team_members(agent.policy.specs)):
        alone = values(agent, batch.observation, batch.action | {name: others[name]})
        torch.testing.assert_close(judged[:, i], alone[:, i])


@pytest.mark.parametrize("share", [False, True])
def test_a_member_alone_acts_as_it_does_in_the_team(share):
    agent, batch = build(share_parameters=share, learning_rate=0.1)
    agent.update(batch)
    seen, blank = batch.observation, torch.zeros(64)
    together = agent.policy.act(Step(observation=seen, reward=blank), agent.policy.initial_state(64)).action
    for name in MIXED:
        member, mask = agent.policy.member(name), seen["action_masks"].get(name)
        step = Step(observation=seen["members"][name], reward=blank, action_mask=None if mask is None else mask.bool())
        torch.testing.assert_close(member.act(step, member.initial_state(64)).action, together[name])
    blue, first, second = (
        optim.flat_parameters(agent.policy.member(n).parameters()) for n in ("blue_0", "red_0", "red_1")
    )
    assert (torch.equal(first, second), torch.equal(first, blue)) == (share, False)
    with pytest.raises(TillerError, match="Did you mean 'scout'"):
        agent.policy.member("scot")


def test_the_number_of_operations_does_not_grow_with_members_of_one_shape():
    def products(count):
        agent, batch = build({f"agent_{i}": (VECTOR, CHOICE) for i in range(count)})
        with torch.profiler.profile() as profile:
            agent.update(batch)
        return sum(event.name.endswith("mm") for event in profile.events())

    assert products(2) == products(6) > 0


def test_policy_delay_holds_the_actors_and_the_targets():
    agent, batch = build(PAIR, **MADDPGConfig.presets["matd3"])
    for moves in (False, True):
        before = [optim.flat_parameters(net.parameters()) for net in (agent.policy, agent.target_critic)]
        agent.update(batch)
        after = [optim.flat_parameters(net.parameters()) for net in (agent.policy, agent.target_critic)]
        assert [not torch.equal(*pair) for pair in zip(before, after, strict=True)] == [moves, moves]


def explored(agent, batch, steps=1, **changes):
    observation = map_tree(lambda leaf: leaf[:1].expand(DRAWS, *leaf.shape[1:]), batch.observation) | changes
    state, actions = agent.policy.initial_state(DRAWS), []
    for _ in range(steps):
        with torch.no_grad():
            decision = agent.policy.act(Step(observation=observation, reward=torch.zeros(DRAWS)), state, explore=True)
        state, actions = decision.state, [*actions, decision.action["a"]]
    return actions


def test_exploration_mixes_the_softmax_with_even_legal_draws():
    agent, batch = build(PAIR, epsilon=0.4)
    make_constant(agent.policy.actors[0].net, 9, 0, np.log(9), 0, 0, 0)
    legal = torch.tensor([0, 1, 1]).expand(DRAWS, 3)
    (action,) = explored(agent, batch, action_masks={"a": legal, "b": legal})
    assert ((action - 5).bincount() / DRAWS).tolist() == [
        0,
        pytest.approx(0.26, abs=0.02),
        pytest.approx(0.74, abs=0.02),
    ]
    with pytest.raises(TillerError, match="mask of 'a' allows no action"):
        explored(agent, batch, action_masks={"a": 0 * legal, "b": legal})


@pytest.mark.parametrize(("noise", "kept"), [("gaussian", 0), ("ornstein-uhlenbeck", 0.85)])
def test_continuous_noise(noise, kept):
    agent, batch = build({"a": (VECTOR, TORQUE), "b": (VECTOR, TORQUE)}, noise=noise, noise_scale=0.1)
    make_constant(agent.policy.actors[0].net, 0, 0, 0, 0)
    first, second = ((action - 4) / 2 for action in explored(agent, batch, 2))
    assert first.std() == pytest.approx(0.1, rel=0.05)
    assert (first * second).mean() / first.var() == pytest.approx(kept, abs=0.05)


@pytest.mark.parametrize(
    ("state", "changes"),
    [
        (None, {"n_step": 3}),
        (CAMERA, {"share_parameters": True, **MADDPGConfig.presets["matd3"]}),
        (None, {"central": False, "replay": dataclasses.replace(TINY["replay"], priority=0.6, memory_mapped=True)}),
    ],
)
def test_a_mixed_team_trains_and_plays_only_legal_actions(state, changes, tmp_path):
    env = functools.partial(World, MIXED, state)
    run = tiller.train(MADDPGConfig(**TINY | changes), env=env, env_steps=25, out=tmp_path, **QUIET)
    assert (run.metrics[-1]["env_steps"], run.metrics[-1]["updates"]) == (25, 4)
    score = tiller.eval(run, env=env, episodes=4, random_members=["red"])
    assert list(score.member_returns) == sorted(MIXED)
    assert score.mean_return == pytest.approx(np.mean(list(score.member_returns.values())))


def test_the_commands_score_what_the_members_earn_alone(tmp_path, capsys):
    def scored(*flags):
        capsys.readouterr()
        main(["eval", run, "--episodes", "2", "--seed", "7", "--json", *flags])
        return json.loads(capsys.readouterr().out)

    run, small = str(tmp_path), "--agent.replay.envs 2 --agent.replay.updates-per-step 0.2 --eval-episodes 1"
    env = "mpe2.simple_adversary_v3(N=1, max_cycles=4)"
    main(
        ["train", "maddpg", "--env", env, "--env-steps", "10", "--checkpoint-every", "10", "--out", run, *small.split()]
    )
    team, env = tiller.load_policy(run), simple_adversary_v3.parallel_env(N=1, max_cycles=4)
    actors, earned = {name: tiller.Actor(team.member(name)) for name in env.possible_agents}, np.zeros((2, 2))
    for episode in range(2):
        observations, _ = env.reset(seed=7 + episode)
        while env.agents:
            observations, rewards, *_ = env.step({name: actors[name](observations[name]) for name in env.agents})
            earned[episode] += rewards["adversary_0"], rewards["agent_0"]
    score = scored()
    assert score["returns"] == pytest.approx(earned.mean(1))
    assert score["member_returns"] == pytest.approx(dict(zip(actors, earned.mean(0), strict=True)))
    # The adversary's reward depends on its own moves alone.
    against, replaced = (scored("--random-members", name)["member_returns"] for name in ("agent", "adversary_0"))
    assert against["adversary_0"] == pytest.approx(earned.mean(0)[0]) != replaced["adversary_0"]
    with pytest.raises(TillerError, match="Did you mean 'adversary'"):
        tiller.eval(run, random_members=["adversry"])
    with pytest.raises(TillerError, match="cannot be collected"):
        tiller.collect(run, episodes=1, to=tmp_path / "log")


def test_opening_a_run_does_not_import_its_environment(tmp_path, monkeypatch):
    (tmp_path / "own_team.py").write_text("from mpe2.simple_v3 import parallel_env\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = tiller.train(MADDPGConfig(**TINY), env="own_team(max_cycles=2)", env_steps=12, out=tmp_path / "run", **QUIET)
    with pytest.raises(TillerError, match=r"Pass --env 'own_team\(max_cycles=2\)'"):
        tiller.eval(run)
    assert list(tiller.eval(run, env="own_team(max_cycles=2)", episodes=1).member_returns) == ["agent_0"]


@pytest.mark.parametrize("name", sorted(set(CONFIGS) - {"maddpg", "pid"}))
def test_a_lone_agent_refuses_a_team(name):
    with pytest.raises(TillerError, match="maddpg"):
        CONFIGS[name]().build(Setup(specs=specs_from_env(lambda: World(PAIR)), env_steps=10))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"env": "CartPole-v1"}, "needs a PettingZoo parallel environment"),
        ({"env": lambda: World({"a": (VECTOR, spaces.Dict(arm=TORQUE))})}, "action of 'a' must be"),
        ({"env": lambda: World({"a": (VECTOR, spaces.Box(0, np.inf))})}, "finite bounds"),
        ({"env": lambda: World({"a": (VECTOR, spaces.MultiBinary(2))})}, "MultiBinary"),
        ({"env": World, "data": tiller.data.from_steps(np.zeros((1, 2)), [0], [0], [1])}, "does not fit"),
    ],
)
def test_what_a_team_cannot_do_is_refused_at_the_start(given, message, tmp_path):
    with pytest.raises(TillerError, match=message):
        tiller.train(MADDPGConfig(), env_steps=10, out=tmp_path / "run", **given)
    assert not (tmp_path / "run").exists()
