import gymnasium as gym
import pytest
import torch

from tiller import Actor, TillerError
from tiller.core import Decision
from tiller.envs import play_episodes, specs_from_env


class Wobbly(torch.nn.Module):
    """Balances a pole badly, by a rule that depends on the rewards so far, so that episodes differ in length."""

    specs = specs_from_env("CartPole-v1")

    def initial_state(self, batch):
        return torch.zeros(batch)

    def act(self, step, state, *, explore=False):
        assert not self.training and not explore
        earned = state + step.reward
        return Decision(action=((step.observation[:, 2] > 0) | (earned % 3 == 0)).long(), state=earned)


def by_hand(seed):
    env, actor = gym.make("CartPole-v1"), Actor(Wobbly())
    (observation, _), reward, total, over = env.reset(seed=seed), 0.0, 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = env.step(actor(observation, reward))
        total, over = total + reward, terminated or truncated
    return total


def test_episode_i_is_seeded_s_plus_i_beyond_one_batch_of_environments():
    expected = [by_hand(1000 + i) for i in range(35)]
    assert len(set(expected)) > 5
    assert play_episodes(Wobbly(), "CartPole-v1", 35, seed=1000) == expected


def test_the_policys_mode_and_the_generator_are_restored():
    policy, before = Wobbly(), torch.get_rng_state()
    play_episodes(policy, "CartPole-v1", 1, seed=5)
    assert policy.training and torch.equal(torch.get_rng_state(), before)


def test_an_overlong_episode_is_cut_with_a_warning():
    with pytest.warns(UserWarning, match="2 episodes had not ended"):
        assert play_episodes(Wobbly(), "CartPole-v1", 2, max_steps=3) == [3, 3]


@pytest.mark.parametrize(
    ("env", "episodes", "message"),
    [("Pendulum-v1", 1, r"\(4,\).*\(3,\)"), ("CartPole-v1", 0, "at least 1"), (gym.Env(), 1, "function that makes")],
)
def test_a_wrong_request_is_refused(env, episodes, message):
    with pytest.raises(TillerError, match=message):
        play_episodes(Wobbly(), env, episodes)
