import math

import numpy as np
import pytest
import torch

import tiller
from tiller import nn
from tiller.agents import DreamerConfig
from tiller.agents.dreamer import imagined_returns, replayed_returns
from tiller.core import Box, Discrete, Replay, Sequences, Setup, Specs, Step

SHAPE = nn.WorldModelShape(recurrent=8, latents=2, classes=4, width=16, bins=41, standardise=False)
SETUP = Setup(specs=Specs(observation=Box((1,)), action=Discrete(2)), updates=100)


def test_an_imagined_action_earns_the_reward_and_value_of_the_next_state():
    """With gamma 0.5 and lambda 0.5, from the end: R2 = 4 + 0.5 * 40 = 24, R1 = 2 + 0.25 * (15 + 12) = 8.75, and
    R0 = 1 + 0.5 * (10 + 4.375) = 8.1875. The start's own reward, 100, and value, 10, count for nothing."""
    rewards, continues, values = torch.tensor([[[100.0, 1, 2, 4]], [[1, 1, 0.5, 1]], [[10, 20, 30, 40]]])
    returns, weights = imagined_returns(rewards, continues, values, gamma=0.5, lam=0.5)
    assert returns.tolist() == [[8.1875, 8.75, 24]]
    assert weights.tolist() == [[1, 0.5, 0.125]]


def test_a_terminal_state_pays_its_reward_and_nothing_after_it_counts():
    continues = torch.tensor([[1.0, 0, 1], [0, 1, 1]])
    returns, weights = imagined_returns(torch.full((2, 3), 3.0), continues, torch.full((2, 3), 50.0), 0.9, 0.95)
    assert returns[0, 0] == 3
    assert weights.tolist() == [[1, 0], [0, 0]]


def test_replayed_returns_bootstrap_at_a_time_limit_and_stop_at_a_termination():
    """Three episodes: states 0 to 2, which is cut; 3 and 4, which terminates; then 5 and 6. With gamma and lambda 0.5,
    R1 = 2 + 0.5 * 30 = 17, R0 = 1 + 0.5 * (10 + 8.5) = 10.25, R3 = 4, and R5 = 6 + 0.5 * 70 = 41."""
    place, blank = torch.arange(7)[None], torch.zeros(1, 7)
    first = (place == 0) | (place == 3) | (place == 5)
    flags = {"first": first, "terminal": place == 4, "observed": place >= 0}
    batch = Sequences(observation=blank, previous_action=blank, reward=place.float() * ~first, **flags)
    returns, known = replayed_returns(batch, 10.0 * (place + 1), 0.5, 0.5)
    assert place[:, :-1][known].tolist() == [0, 1, 3, 5]
    assert returns[known].tolist() == [10.25, 17, 4, 41]


def coin_tosses(count):
    """Episodes of two steps. Each pays 4 times its action, and the second terminates."""
    actions, time = torch.randint(2, (count, 3)), torch.arange(3).expand(count, 3)
    return Sequences(
        observation=time[..., None].float(),
        previous_action=actions,
        reward=4.0 * actions * (time > 0),
        first=time == 0,
        terminal=time == 2,
        observed=time >= 0,
    )


def test_the_model_credits_a_reward_and_an_ending_to_the_state_that_they_came_with():
    torch.manual_seed(0)
    agent = DreamerConfig(model=SHAPE, learning_rate=0.02, free_nats=0).build(SETUP)
    for _ in range(120):
        agent.learn_model(coin_tosses(32))
    batch = coin_tosses(16)
    states = agent.model.observe(batch)[0][:, 1:]
    torch.testing.assert_close(agent.model.reward(states).mean, batch.reward[:, 1:], atol=0.5, rtol=0)
    assert ((agent.model.flags(states)[..., 0] < 0) == batch.terminal[:, 1:]).all()


@pytest.mark.parametrize("blocks", [1, 2])
def test_nothing_crosses_the_start_of_an_episode(blocks):
    rssm, first = nn.RSSM(3, 2, recurrent=4, width=8, latents=2, classes=3, blocks=blocks), torch.eye(4).bool()[[2]]
    actions, embeddings = torch.randn(1, 4, 2, requires_grad=True), torch.randn(1, 4, 3, requires_grad=True)
    rssm.observe_sequence(actions, embeddings, first)[0][:, 3].square().sum().backward()
    assert actions.grad.any(-1).tolist() == [[False, False, False, True]]
    assert embeddings.grad.any(-1).tolist() == [[False, False, True, True]]


def test_each_divergence_trains_one_side_and_the_uniform_mix_keeps_it_finite():
    rssm = nn.RSSM(1, 1, recurrent=2, width=4, latents=1, classes=2, uniform_mix=0.2)
    for parameter in rssm.prior.layers[-1].parameters():
        parameter.data.zero_()
    logits = torch.tensor([[3.0, 0], [1e4, 0]], requires_grad=True)
    dynamics, representation = rssm.divergences(torch.zeros(2, 4), logits)
    assert dynamics[1].item() == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))
    assert torch.equal(dynamics, representation)
    sides = [rssm.prior.layers[-1].bias, logits]
    for loss, trained in ((dynamics, [True, False]), (representation, [False, True])):
        grads = torch.autograd.grad(loss.sum(), sides, allow_unused=True, retain_graph=True)
        assert [grad is not None for grad in grads] == trained


def test_acting_follows_the_states_that_training_sees(monkeypatch):
    policy, seen = nn.LatentPolicy(SETUP, SHAPE).eval(), torch.randn(1, 3, 1)
    state, actions, latents = policy.initial_state(1), [torch.zeros(1).long()], []
    for observation in seen.unbind(1):
        decision = policy.act(Step(observation=observation, reward=torch.zeros(1)), state)
        state = decision.state
        actions.append(decision.action)
        latents.append(state["latent"])
    likeliest = policy.model.rssm._join
    monkeypatch.setattr(policy.model.rssm, "_join", lambda memory, logits, sample: likeliest(memory, logits, False))
    batch = Sequences(**vars(coin_tosses(1)) | {"observation": seen, "previous_action": torch.stack(actions[:3], 1)})
    torch.testing.assert_close(policy.model.observe(batch)[0], torch.stack(latents, 1))


def test_returns_are_scaled_by_their_percentile_range_but_never_up():
    spread = nn.PercentileRange(rate=0.5)
    spread.update(torch.linspace(0, 1, 101))
    assert spread() == 1
    spread.update(torch.linspace(0, 100, 101))
    assert spread().item() == pytest.approx(0.5 * 0.45 + 0.5 * 90)


def test_the_replay_ratio_sets_the_updates_for_each_step():
    agent = DreamerConfig(model=SHAPE, batch_size=16, length=64, replay_ratio=512).build(SETUP)
    assert agent.sampling.replay.updates_per_step == 0.5


@pytest.mark.parametrize("millions", [12, 200])
def test_size_presets_are_about_as_large_as_their_names(millions):
    specs = Specs(observation=Box((64, 64, 3), 0, 255, np.uint8), action=Discrete(18))
    with torch.device("meta"):
        agent = DreamerConfig(**DreamerConfig.presets[f"{millions}m"]).build(Setup(specs=specs))
    count = sum(weight.numel() for module in (agent.policy, agent.critic) for weight in module.parameters())
    assert 0.6 < count / 1e6 / millions < 1.4


@pytest.mark.parametrize("blocks", [1, 4])
def test_an_untrained_model_keeps_what_it_holds_for_ten_steps(blocks):
    torch.manual_seed(0)
    rssm = nn.RSSM(1, 1, recurrent=64, width=64, latents=2, classes=4, blocks=blocks)
    states = torch.zeros(2, rssm.size)
    states[1, :64] = 0.1
    for _ in range(10):
        states = torch.cat([rssm.advance(states, torch.zeros(2, 1)), states[:, 64:]], 1)
    assert (states[1] - states[0])[:64].mean() > 0.03  # Gates alone would leave 0.1 * 0.73 ** 10 = 0.004.


def test_updates_per_step_is_said_to_do_nothing_beside_a_replay_ratio(tmp_path, caplog):
    config = DreamerConfig(model=SHAPE, replay_ratio=1, replay=Replay(updates_per_step=5))
    tiller.train(config, env="CartPole-v1", env_steps=4, out=tmp_path, eval_episodes=0, progress=False)
    assert "agent.replay.updates_per_step has no effect while agent.replay_ratio is set" in caplog.text
