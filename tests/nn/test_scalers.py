import numpy as np
import pytest
import torch

from tiller import TillerError, nn
from tiller.core import Box, Discrete, Moments, Statistics, execution_mode

COLUMNS = Moments.of([[90.0, 7.0], [110.0, 7.0]])


def statistics(rewards, returns):
    return Statistics(observations={}, rewards=Moments.of(rewards), returns=Moments.of(returns), longest_episode=1)


@pytest.mark.parametrize(("method", "expected"), [("standard", [-(0.5**0.5), 2**0.5]), ("min-max", [-1, 1])])
def test_observation_methods(method, expected):
    scale = nn.ObservationScaler(Box((1,)), {"": Moments.of([[0.0], [0.0], [6.0]])}, method)
    scaled = scale(torch.tensor([[[0.0], [6.0]]], dtype=torch.float64))
    torch.testing.assert_close(scaled, torch.tensor(expected, dtype=torch.float32).view(1, 2, 1))


@pytest.mark.parametrize("method", ["standard", "min-max"])
def test_a_constant_column_gets_the_divisor_one(method):
    assert nn.ObservationScaler(Box((2,)), {"": COLUMNS}, method)(torch.tensor([110.0, 8.0])).tolist() == [1, 1]


def test_statistics_ignore_padding():
    moments = Moments.of([[[9.0], [11.0], [999.0]]], mask=[[True, True, False]])
    assert nn.ObservationScaler(Box((1,)), {"": moments})(torch.tensor([12.0])).item() == 2


def test_pixels_and_choices_in_a_dict():
    spec = {"camera": Box((1, 1, 2), dtype="uint8"), "gear": Discrete(3, start=5)}
    scaled = nn.ObservationScaler(spec)({"gear": torch.tensor(7), "camera": torch.tensor([[[0, 255]]]).byte()})
    assert {key: leaf.tolist() for key, leaf in scaled.items()} == {"camera": [[[0, 1]]], "gear": [0, 0, 1]}
    assert nn.scaled_spec(spec) == {"camera": Box((1, 1, 2)), "gear": Box((3,))}


def test_a_loaded_scaler_stays_frozen_while_evaluating():
    scale = nn.ObservationScaler(Box((2,)))
    scale.load_state_dict(nn.ObservationScaler(Box((2,)), {"": COLUMNS}).state_dict())
    with execution_mode("eval"):
        assert {scale(torch.tensor([[110.0, 7.0]]))[0, 0].item() for _ in range(50)} == {1.0}


def test_actions_round_trip_within_their_bounds():
    scale = nn.ActionScaler(Box((2,), [2, 0.3], [6, 0.3]))
    actions = torch.tensor([[2, 0.3], [5, 0.3], [6, 0.3]])
    assert scale(actions).tolist() == [[-1, 0], [0.5, 0], [1, 0]]
    assert torch.equal(scale.inverse(scale(actions)), actions)
    assert scale(torch.tensor([9.0, 9.0])).tolist() == [1, 0]
    assert torch.equal(scale.inverse(torch.tensor([3.0, -0.7])), actions[-1])


def test_discrete_actions_count_from_their_start():
    scale = nn.ActionScaler(Discrete(3, start=5))
    assert scale(torch.tensor([5, 7])).tolist() == [0, 2]
    assert scale.inverse(torch.tensor([0, 2])).tolist() == [5, 7]


def test_rewards_are_clipped_then_shifted_then_multiplied():
    assert nn.RewardScaler(scale=2, shift=1, low=-1, high=3)(torch.tensor([-5.0, 0, 9])).tolist() == [0, 2, 8]


@pytest.mark.parametrize(
    ("method", "rewards", "returns", "expected"),
    [
        ("standard", [1.0, 5.0], [0.0], 2),
        ("standard", [5.0, 5.0], [0.0], 2),
        ("return-range", [0.0], [100.0, 600.0], 14),
        ("return-range", [0.0], [-250.0], 28),
        ("return-range", [0.0], [0.0], 7),
        ("none", [1.0, 5.0], [100.0, 600.0], 7),
    ],
)
def test_rewards_scaled_from_the_logs(method, rewards, returns, expected):
    assert nn.RewardScaler.named(method, statistics(rewards, returns))(torch.tensor(7.0)).item() == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ObservationScaler(Box((2,)))(torch.zeros(4, 1)), "must have shape"),
        (lambda: nn.ObservationScaler(Box((2,)), method="robust"), "not a way to scale"),
        (lambda: nn.ActionScaler(Box((2,), -1, 1))(torch.zeros(4, 1)), "must have shape"),
        (lambda: nn.ActionScaler(Box((1,), 0, np.inf)), "finite bounds"),
        (lambda: nn.RewardScaler(low=1, high=0), "must not exceed"),
        (lambda: nn.RewardScaler.named("robust", None), "not a way to scale"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(TillerError, match=message):
        call()


def test_a_running_scaler_pools_batches_of_any_size():
    scale = nn.RunningScaler((2,))
    assert scale(torch.tensor([3.0, 8.0])).tolist() == [3, 8]
    for values in ([2.0], [], [4.0, 4.0, 4.0, 5.0], [5.0, 7.0, 9.0]):  # Mean 5, deviation 2.
        scale.update(torch.tensor([[value, 7.0] for value in values]).view(-1, 2))
    assert scale(torch.tensor([9.0, 8.0])).tolist() == pytest.approx([2, 1])
    assert scale.inverse(torch.tensor([2.0, 1.0])).tolist() == pytest.approx([9, 8])


def test_a_running_scaler_learns_only_when_told_and_in_training_mode():
    spec = {"speed": Box(()), "gear": Discrete(2)}
    scale, loaded = (nn.ObservationScaler(spec, method="running") for _ in range(2))
    scale.update({"speed": torch.tensor([90.0, 110.0]), "gear": torch.tensor([0, 1])})
    shown = {"speed": torch.tensor([110.0, 1e6]), "gear": torch.tensor([0, 1])}
    assert [scale(shown)["speed"].tolist() for _ in range(2)] == [[1, 10]] * 2
    loaded.load_state_dict(scale.state_dict())
    loaded.eval().update(shown)
    assert loaded(shown)["speed"].tolist() == [1, 10]
