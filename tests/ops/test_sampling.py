import math

import pytest
import torch

from tiller import ops
from tiller.core.errors import TillerError
from tiller.core.specs import Box, Discrete

LOGITS = torch.tensor([0.1, 0.2, 0.7]).log().expand(60_000, 3)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def shares(indices):
    return (indices.flatten().bincount(minlength=3) / indices.numel()).tolist()


def test_epsilon_greedy_explores_each_row_uniformly():
    assert shares(ops.epsilon_greedy(LOGITS, 0.3)) == pytest.approx([0.1, 0.1, 0.8], abs=0.01)
    assert shares(ops.epsilon_greedy(LOGITS, 0)) == [0, 0, 1]


def test_epsilon_greedy_never_picks_a_masked_action():
    mask = torch.tensor([True, True, False]).expand_as(LOGITS)
    assert shares(ops.epsilon_greedy(LOGITS, 0.5, mask)) == [*(pytest.approx(p, abs=0.01) for p in (0.25, 0.75)), 0]


def test_each_row_can_have_its_own_epsilon():
    greedy, random = ops.epsilon_greedy(LOGITS.expand(2, -1, -1), torch.tensor([[0.0], [1]]).expand(2, len(LOGITS)))
    assert shares(greedy) == [0, 0, 1]
    assert shares(random) == pytest.approx([1 / 3] * 3, abs=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gumbel_noise_has_the_right_moments(dtype):
    noise = ops.gumbel_noise(torch.empty(1_000_000, dtype=dtype)).double()
    assert [noise.mean().item(), noise.var().item()] == pytest.approx([0.5772, math.pi**2 / 6], abs=0.02)


def test_gumbel_noise_is_finite_for_a_uniform_draw_of_zero(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda *_, **__: torch.tensor([0, 1 - 2**-24]))
    assert ops.gumbel_noise(torch.empty(2)).isfinite().all()


def test_hard_gumbel_softmax_samples_the_softmax_at_any_temperature():
    drawn = ops.gumbel_softmax(LOGITS, temperature=5, hard=True)
    assert drawn.unique().tolist() == [0, 1]
    assert drawn.mean(0).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01)


def test_gumbel_softmax_without_noise_is_a_tempered_softmax_and_so_is_the_hard_gradient():
    def soft(x):
        return (x / 2).softmax(-1)

    torch.testing.assert_close(ops.gumbel_softmax(LOGITS[0], temperature=2, noise=False), soft(LOGITS[0]))
    hard = torch.func.jacrev(lambda x: ops.gumbel_softmax(x, temperature=2, hard=True, noise=False))
    torch.testing.assert_close(hard(LOGITS[0]), torch.func.jacrev(soft)(LOGITS[0]))


def test_straight_through_samples_follow_the_mixed_probabilities():
    drawn = ops.straight_through_categorical(torch.cat([LOGITS, LOGITS.flip(-1)], -1), 3, uniform_mix=0.3)
    assert drawn.unique().tolist() == [0, 1]
    torch.testing.assert_close(drawn.mean(0), torch.tensor([[0.17, 0.24, 0.59], [0.59, 0.24, 0.17]]), atol=0.01, rtol=0)
    assert ops.straight_through_categorical(LOGITS, 3, sample=False).mean(0).tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("sample", [True, False])
def test_the_straight_through_gradient_is_that_of_the_probabilities(sample):
    logits, jacobian = torch.randn(6), torch.autograd.functional.jacobian
    torch.testing.assert_close(
        jacobian(lambda x: ops.straight_through_categorical(x, 3, sample=sample, uniform_mix=0.1), logits),
        jacobian(lambda x: 0.9 * x.view(2, 3).softmax(-1), logits),
    )


def test_target_entropy():
    assert ops.target_entropy(Box((2, 3))) == -6
    assert ops.target_entropy(Discrete(1)) == 0
    assert ops.target_entropy(Discrete(2), floor=5) == math.log(2)
    assert ops.target_entropy({"gear": Discrete(4), "steer": Box(())}) == pytest.approx(0.3 - 1)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ops.gumbel_softmax(LOGITS, temperature=0), "temperature"),
        (lambda: ops.epsilon_greedy(LOGITS, 1.5), "epsilon"),
        (lambda: ops.epsilon_greedy(LOGITS, torch.ones(1)), "epsilon"),
        (lambda: ops.straight_through_categorical(LOGITS, 2), "multiple of 2"),
        (lambda: ops.straight_through_categorical(LOGITS, 3, uniform_mix=2), "uniform_mix"),
        (lambda: ops.target_entropy(Discrete(3), portion=0), "portion"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(TillerError, match=cause):
        call()
