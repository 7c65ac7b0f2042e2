import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tiller.core.errors import TillerError
from tiller.optim import Lamb


def reference(weights, history, decay, limit, adapt):
    """The paper's rule in NumPy, at rate 0.1."""
    first, second = [0.0] * len(weights), [0.0] * len(weights)
    for step, gradients in enumerate(history, 1):
        shrink = max(1, np.sqrt(sum((g**2).sum() for g in gradients)) / (limit or np.inf))
        for i, (w, g) in enumerate(zip(weights, gradients, strict=True)):
            first[i] = 0.9 * first[i] + 0.1 * g / shrink
            second[i] = 0.999 * second[i] + 0.001 * (g / shrink) ** 2
            u = first[i] / (1 - 0.9**step) / (np.sqrt(second[i] / (1 - 0.999**step)) + 1e-8) + decay * w
            trust = np.linalg.norm(w) / np.linalg.norm(u) if (adapt or decay) and w.any() else 1
            weights[i] = w - 0.1 * trust * u
    return weights


@given(st.integers(0, 99), st.sampled_from([0.0, 0.01]), st.sampled_from([None, 1.0, 99.0]), st.booleans())
def test_matches_the_formula_and_leaves_gradients_alone(seed, decay, limit, adapt):
    rng = np.random.default_rng(seed)
    start = [rng.normal(size=(3, 7)).T, rng.normal(size=(5, 2)), np.zeros(4)]
    history = [[rng.normal(size=w.shape) for w in start] for _ in range(3)]
    weights = [nn.Parameter(torch.tensor(w)) for w in start]
    groups = [{"params": weights[:2]}, {"params": weights[2:]}]
    optimizer = Lamb(groups, 0.1, weight_decay=decay, max_grad_norm=limit, always_adapt=adapt)
    for gradients in history:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
        assert [weight.grad.tolist() for weight in weights] == [gradient.tolist() for gradient in gradients]
    for weight, expected in zip(weights, reference(start, history, decay, limit, adapt), strict=True):
        np.testing.assert_allclose(weight.detach(), expected, rtol=1e-9, atol=1e-12)


def test_large_networks_match_the_formula_too():
    rng = np.random.default_rng(0)
    start, gradients = ([rng.normal(size=size) for size in (5, 200_000, 200_000, 3)] for _ in range(2))
    weights = [nn.Parameter(torch.tensor(w)) for w in start]
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = torch.tensor(gradient)
    Lamb(weights, 0.1, weight_decay=0.01, max_grad_norm=1.0).step()
    for weight, expected in zip(weights, reference(start, [gradients], 0.01, 1.0, True), strict=True):
        np.testing.assert_allclose(weight.detach(), expected, rtol=1e-9, atol=1e-12)


def test_trust_is_on_by_default_and_idle_weights_stay():
    moving, flat, unused = (nn.Parameter(torch.tensor([3.0, 4.0])) for _ in range(3))

    def closure():
        loss = moving[0] + 0 * flat.sum()
        loss.backward()
        return loss

    assert Lamb([moving, flat, unused], 0.1).step(closure) == 3
    assert moving.tolist() == pytest.approx([2.5, 4])
    assert flat.tolist() == unused.tolist() == [3, 4]


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0.9, 1)}, {"weight_decay": -1}, {"max_grad_norm": 0}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(TillerError, match=next(iter(bad))):
        Lamb([torch.zeros(1)], **bad)
