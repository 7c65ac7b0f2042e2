import numpy as np
import pandas as pd
import pytest
import torch
from tiny_runs import MODEL, TRANSFORMER

from tiller import Actor, TillerError, agents
from tiller.core import Box, Decision, Discrete, MultiDiscrete, Setup, Specs
from tiller.nn import GreedyPolicy, MLPPolicy


class ReturnTable(torch.nn.Module):
    """Answers with the observation plus all the rewards of the episode so far."""

    specs = Specs(observation=Box((1,)), action=Box((1,)))

    def initial_state(self, batch):
        return torch.zeros(batch)

    def act(self, step, state, *, explore=False):
        return Decision(action=step.observation + (state + step.reward)[:, None], state=state + step.reward)


def test_state_is_kept_until_a_reset_and_is_not_shared():
    policy = ReturnTable()
    actor, other = Actor(policy), Actor(policy)
    assert [actor([10.0], reward).tolist() for reward in (0, 2, 5)] == [[10], [12], [17]]
    assert other([10.0]).tolist() == [10]
    actor.reset()
    assert actor([10.0]).tolist() == [10] and not policy.training


@pytest.mark.parametrize(
    ("observation", "reward", "message"),
    [([np.nan], 1, "finite"), (["a"], 1, "finite"), ([1, 2], 1, r"shape \(1,\), got \(2,\)"), ([1], np.inf, "reward")],
)
def test_bad_input_is_refused_and_leaves_the_state_alone(observation, reward, message):
    actor = Actor(ReturnTable())
    with pytest.raises(TillerError, match=message):
        actor(observation, reward)
    assert actor([0.0]).tolist() == [0]


def test_discrete_values_keep_their_start_and_obey_the_mask():
    torch.manual_seed(0)
    specs = Specs(observation=Discrete(2, start=1), action=Discrete(3, start=5))
    actor = Actor(MLPPolicy(Setup(specs=specs, updates=1), (4,)), explore=True)
    assert {actor(2) for _ in range(50)} == {5, 6, 7}
    assert {actor(2, action_mask=[1, 0, 1]) for _ in range(50)} == {5, 7}
    with pytest.raises(TillerError, match="allows no action"):
        actor(2, action_mask=[0, 0, 0])
    with pytest.raises(TillerError, match="discrete from 1 to 2"):
        actor(0)


class Thermostat(ReturnTable):
    """Chooses its second action when the first reading is below the second."""

    specs = Specs(observation=Box((2,), names=["Room", "target"]), action=Discrete(2, 5, ("cool", "heat")))

    def act(self, step, state, *, explore=False):
        return Decision(action=5 + (step.observation[:, 0] < step.observation[:, 1]), state=state)


def test_named_readings_come_in_any_order_and_the_answer_is_a_label():
    actor = Actor(Thermostat())
    assert actor({"target": 21, "room": 18.5, "note": "ignored"}) == actor([18.5, 21]) == "heat"
    assert actor({"Room": 25, "target": 21}) == actor(pd.Series({"target": 21, "Room": 25})) == "cool"


@pytest.mark.parametrize(
    ("policy", "readings", "message"),
    [
        (Thermostat, {"Room": 1}, "'target' is missing"),
        (Thermostat, {"Room": None, "target": 1}, "'Room' must be one finite number"),
        (ReturnTable, {"Room": 1}, "did not learn from named columns"),
    ],
)
def test_a_bad_reading_is_named(policy, readings, message):
    with pytest.raises(TillerError, match=message):
        Actor(policy())(readings)


def giving(outputs, policy_type, action):
    """An Actor whose network has these outputs, whatever it sees."""
    policy = policy_type(Setup(specs=Specs(observation=Box((1,)), action=action)), ())
    weight, bias = policy.net.parameters()
    weight.data.zero_()
    bias.data.copy_(torch.tensor(outputs))
    return Actor(policy)


def test_probabilities_are_in_the_order_of_the_mask_and_obey_it():
    actor = giving(np.log([1, 3, 1, 2, 5]), MLPPolicy, MultiDiscrete((2, 3), (0, 7)))
    assert actor.probabilities([0.0]) == pytest.approx([1 / 4, 3 / 4, 1 / 8, 2 / 8, 5 / 8])
    assert actor.probabilities([0.0], action_mask=[1, 1, 1, 1, 0]) == pytest.approx([1 / 4, 3 / 4, 1 / 3, 2 / 3, 0])
    with pytest.raises(TillerError, match="holds no Q-values"):
        actor.q_values([0.0])
    with pytest.raises(TillerError, match="Its actions are continuous"):
        giving([0.0], MLPPolicy, Box((1,), -1, 1)).probabilities([0.0])


def test_a_policy_that_chooses_by_value_gives_its_values():
    actor = giving([2.0, 7.0, -1.0], GreedyPolicy, Discrete(3, 5))
    assert actor.q_values([0.0]).tolist() == [2, 7, -1] and actor([0.0]) == 6
    with pytest.raises(TillerError, match="use q_values"):
        actor.probabilities([0.0])


@pytest.mark.parametrize(
    "config", [agents.DTConfig(**TRANSFORMER), agents.DreamerConfig(model=MODEL), agents.PPOConfig(memory=4)], ids=type
)
def test_asking_for_probabilities_takes_no_step(config):
    policy = config.build(Setup(specs=Specs(observation=Box((1,)), action=Discrete(3)), updates=1)).policy
    asked, left_alone = Actor(policy), Actor(policy)
    for reading in (1.0, -2.0, 3.0):
        asked.probabilities([9.0])
        chances = asked.probabilities([reading])
        assert chances.sum() == pytest.approx(1) and (chances == left_alone.probabilities([reading])).all()
        assert asked([reading]) == left_alone([reading]) == chances.argmax()
