import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import ops
from tiller.core.errors import TillerError


@given(st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=1).filter(lambda row: any(m for _, m in row)))
def test_masked_choices_match_a_loop(row):
    logits, mask = torch.tensor(row, dtype=torch.float64).T
    logits = logits.masked_fill(mask == 0, torch.nan)
    weights = [math.exp(logit) * legal for logit, legal in row]
    expected = pytest.approx([weight / sum(weights) for weight in weights], abs=0, rel=1e-12)
    assert ops.masked_softmax(logits, mask).tolist() == expected
    assert ops.masked_log_softmax(logits, mask).exp().tolist() == expected
    assert ops.best_index(logits, mask) == weights.index(max(weights))


def test_a_very_low_legal_logit_still_wins():
    mask = torch.tensor([False, True])
    assert ops.masked_softmax(torch.tensor([0.0, -104]), mask).tolist() == [0, 1]
    assert ops.best_index(torch.tensor([0, -torch.inf]), mask) == 1
    assert ops.best_index(torch.tensor([5, 3]), mask) == 1


def test_entropy_and_its_gradient_are_finite_under_masks_and_padding():
    logits = torch.tensor([[1, 1, torch.nan], [0, 5, torch.nan]], requires_grad=True)
    log_probs = ops.masked_log_softmax(logits, torch.tensor([[1, 1, 0], [0, 0, 0]]))
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    assert entropy.tolist() == pytest.approx([math.log(2), math.log(3)])
    assert torch.autograd.grad(10 * entropy.sum(), logits)[0].isfinite().all()


def test_no_mask_allows_everything():
    logits = torch.tensor([0.0, 2, 1])
    assert torch.equal(ops.masked_softmax(logits, None), logits.softmax(-1))
    assert torch.equal(ops.masked_log_softmax(logits, None), logits.log_softmax(-1))


@pytest.mark.parametrize("batch", [(), (2,), (2, 1, 4)])
def test_ties_give_exactly_one_1(batch):
    assert torch.equal(ops.best_one_hot(torch.ones(*batch, 3)), torch.tensor([1.0, 0, 0]).expand(*batch, 3))


@pytest.mark.parametrize("function", [ops.masked_softmax, ops.masked_log_softmax, ops.best_index, ops.best_one_hot])
def test_a_mask_is_not_broadcast(function):
    with pytest.raises(TillerError, match="shapes"):
        function(torch.zeros(2, 3), torch.ones(3))
