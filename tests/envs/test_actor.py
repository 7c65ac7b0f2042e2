import numpy as np
import pandas as pd
import pytest
import torch

from tiller import Actor, TillerError
from tiller.core import Box, Decision, Discrete, Setup, Specs
from tiller.nn import MLPPolicy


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
