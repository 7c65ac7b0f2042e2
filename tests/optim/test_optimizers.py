import math

import pytest
import torch
from torch import nn

from tiller.core.errors import TillerError
from tiller.optim import Lamb, adam, copy_optimizer_state, minimize, reset_optimizer


def scalars(*values):
    return [nn.Parameter(torch.tensor(value, dtype=torch.float64)) for value in values]


def test_adam_is_fused_and_decays_only_on_request():
    plain, decayed = scalars(2.0, 2.0)
    optimizer = adam([{"params": [plain]}, {"params": [decayed], "weight_decay": 0.5}], 0.1)
    minimize(3 * (plain + decayed), optimizer)
    assert [plain.item(), decayed.item()] == pytest.approx([1.9, 1.8])
    assert optimizer.defaults["fused"]
    with pytest.raises(TillerError, match="learning rate"):
        adam([plain], -1.0)


@pytest.mark.parametrize(("limit", "expected"), [(None, [-3, -4]), (math.inf, [-3, -4]), (1.0, [-0.6, -0.8])])
def test_minimize_clears_then_clips_across_groups(limit, expected):
    a, b, unused = scalars(0.0, 0.0, 0.0)
    a.grad, unused.grad = torch.ones_like(a), torch.ones_like(a)
    optimizer = torch.optim.SGD([{"params": [a]}, {"params": [b, unused]}], lr=1.0)
    norm = minimize(3 * a + 4 * b, optimizer, max_grad_norm=limit)
    assert [a.item(), b.item(), unused.item()] == pytest.approx([*expected, 0])
    assert norm == (None if limit is None else 5)


def test_minimize_touches_only_its_own_trainable_parameters():
    ours, frozen, theirs = scalars(1.0, 2.0, 3.0)
    minimize(ours * frozen.requires_grad_(False) * theirs, torch.optim.SGD([ours, frozen], lr=1.0))
    assert (ours.item(), frozen.item(), theirs.grad) == (-5, 2, None)


def test_clipping_a_zero_gradient_gives_no_nan():
    (weight,) = scalars(1.0)
    minimize(0 * weight, torch.optim.SGD([weight], lr=1.0), max_grad_norm=1.0)
    assert weight.item() == 1


def test_minimize_reads_no_values():
    weight = nn.Parameter(torch.empty(3, device="meta"))
    assert minimize(weight.sum(), torch.optim.SGD([weight], lr=1.0), max_grad_norm=1.0).is_meta


def test_minimize_refuses_what_cannot_train():
    weight, other = scalars(1.0, 1.0)
    optimizer = adam([weight], 0.1)
    with pytest.raises(TillerError, match="scalar"):
        minimize(weight.expand(2), optimizer)
    with pytest.raises(TillerError, match="max_grad_norm"):
        minimize(weight * 2, optimizer, max_grad_norm=0.0)
    with pytest.raises(TillerError, match="depends on none"):
        minimize(other * 2, optimizer)
    with pytest.raises(TillerError, match="frozen"):
        minimize(other * weight.requires_grad_(False), optimizer)


def test_copied_state_keeps_the_receivers_settings_and_shares_nothing():
    a, b = scalars([1.0], [1.0])
    source, target = adam([a], 0.1), adam([b], 0.5, betas=(0.5, 0.5))
    minimize(2 * a, source)
    copy_optimizer_state(target, source)
    minimize(7 * a, source)
    assert (target.param_groups[0]["lr"], target.param_groups[0]["betas"]) == (0.5, (0.5, 0.5))
    state = {slot: value.item() for slot, value in target.state[b].items()}
    assert state == pytest.approx({"step": 1, "exp_avg": 0.2, "exp_avg_sq": 0.004})
    with pytest.raises(TillerError, match="shape"):
        copy_optimizer_state(adam(scalars([1.0, 2.0]), 0.1), source)
    with pytest.raises(TillerError, match="AdamW into Lamb"):
        copy_optimizer_state(Lamb([b]), source)


@pytest.mark.parametrize("build", [adam, Lamb, torch.optim.RMSprop, torch.optim.Adagrad])
def test_a_reset_optimizer_acts_like_a_new_one(build):
    (used,) = scalars(1.0)
    optimizer = build([used], 0.1)
    minimize(9 * used, optimizer)
    reset_optimizer(optimizer)
    (fresh,) = scalars(used.item())
    minimize(-used, optimizer)
    minimize(-fresh, build([fresh], 0.1))
    assert used == fresh
    assert optimizer.state[used]["step"] == 1


@pytest.mark.parametrize("kernels", ["Plain", "Fused"])
def test_adam_equals_torchs_adamw_when_gradients_come_and_go(monkeypatch, kernels):
    from tiller.optim import _foreach, optimizers

    monkeypatch.setattr(optimizers, "foreach", getattr(_foreach, kernels))
    torch.manual_seed(0)
    ours = [torch.randn(5, 3, requires_grad=True), torch.randn(4, requires_grad=True)]
    theirs = [weight.detach().clone().requires_grad_() for weight in ours]
    fast, plain = optimizers.adam(ours, 0.1, weight_decay=0.2), torch.optim.AdamW(theirs, 0.1, weight_decay=0.2)
    for step in range(8):
        for i, (mine, twin) in enumerate(zip(ours, theirs, strict=True)):
            mine.grad = twin.grad = None if i and step in (0, 1, 5) else torch.randn_like(mine)
        fast.step()
        plain.step()
    torch.testing.assert_close(ours, theirs)
