import copy

import pytest
import torch
from safetensors.torch import load, save

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Discrete
from tiller.nn.noise import GaussianNoise, OrnsteinUhlenbeckNoise

ACTION = {"grip": Box(()), "arm": {"joints": Box((2, 3))}}
both = pytest.mark.parametrize("kind", [GaussianNoise, OrnsteinUhlenbeckNoise])


def draw(noise):
    return noise(generator=torch.Generator().manual_seed(0))


@both
@pytest.mark.parametrize("batch", [(), (4, 5)])
def test_noise_is_shaped_like_the_action_whatever_the_key_order(kind, batch):
    noise = draw(kind(ACTION, *batch, dtype=torch.float64))
    assert (noise["grip"].shape, noise["arm"]["joints"].shape) == (batch, (*batch, 2, 3))
    assert noise["grip"].dtype == torch.float64
    torch.testing.assert_close(noise, draw(kind(dict(reversed(ACTION.items())), *batch).double()))


@pytest.mark.parametrize(
    ("kind", "std", "correlation"),
    [(GaussianNoise, 0.1, 0), (OrnsteinUhlenbeckNoise, 0.2 / (1 - 0.85**2) ** 0.5, 0.85)],
)
def test_spread_and_correlation_in_time(kind, std, correlation):
    torch.manual_seed(0)
    noise = kind(Box(()), 60_000)
    last = torch.stack([noise() for _ in range(40)][-2:])
    assert last.std().item() == pytest.approx(std, rel=0.02)
    assert last.corrcoef()[0, 1].item() == pytest.approx(correlation, abs=0.02)


def test_only_flagged_rows_are_reset():
    noise = OrnsteinUhlenbeckNoise(Box((2,)), 2, mu=1)
    first = draw(noise)
    noise.reset(torch.tensor([True, False]))
    assert noise.state.tolist() == [[1, 1], first[1].tolist()]
    noise.reset()
    assert torch.equal(draw(noise), first)


@both
def test_a_checkpoint_carries_on_where_it_left_off(kind):
    noise, restored = kind(ACTION, 3), kind(ACTION, 3)
    draw(noise)
    noise.scale.fill_(0.5)
    restored.load_state_dict(load(save(noise.state_dict())))
    torch.testing.assert_close(draw(restored), draw(noise))


@both
def test_compiles_without_graph_breaks(kind):
    noise = kind(ACTION, 3)
    twin = copy.deepcopy(noise)
    with torch.random.fork_rng():
        compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")()
    torch.testing.assert_close((compiled, twin.state_dict()), (noise(), noise.state_dict()))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: GaussianNoise({"gear": Discrete(3)}), "gear is discrete"),
        (lambda: GaussianNoise(ACTION, scale=-1), "scale"),
        (lambda: OrnsteinUhlenbeckNoise(ACTION, theta=2), "theta"),
        (lambda: OrnsteinUhlenbeckNoise(ACTION, 3).reset(torch.ones(1)), "batch shape"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(TillerError, match=cause):
        call()
