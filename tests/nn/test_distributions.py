import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import ops
from tiller.core.errors import TillerError
from tiller.nn.distributions import TanhDelta, TanhNormal, TwoHot
from tiller.nn.policies.mlp import legal_categorical


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_two_hot_has_the_values_worked_out_by_hand():
    two_hot = TwoHot(torch.tensor([0, 0.25, 0.75]).log(), ops.two_hot_bins(-2, 2, 3))
    assert [two_hot.mean.item(), two_hot.mode.item()] == pytest.approx([1.5, 2])
    assert two_hot.log_prob(torch.tensor(1.0)).item() == pytest.approx(math.log(0.25 * 0.75) / 2)
    assert two_hot.sample((30_000,)).mean().item() == pytest.approx(1.5, abs=0.03)


def test_a_fitted_two_hot_has_the_mean_of_its_targets_even_with_symexp_bins():
    bins, targets = ops.two_hot_bins(-20, 20, 255, spacing="symexp"), torch.tensor([0.0, 1, 299])
    logits = (ops.two_hot_encode(targets, bins).mean(0) + 1e-20).log().requires_grad_()
    fitted = TwoHot(logits, bins)
    assert torch.autograd.grad(fitted.log_prob(targets).mean(), logits)[0].abs().max() < 1e-6
    assert fitted.mean.item() == pytest.approx(100)
    assert TwoHot(torch.zeros(255), bins).mean == 0


@given(st.floats(-1, 1), st.floats(0.2, 0.8), st.floats(-10, 10), st.floats(0.1, 10))
def test_the_tanh_normal_density_integrates_to_one(loc, scale, low, width):
    actions = torch.linspace(low, low + width, 4001, dtype=torch.float64)
    density = TanhNormal(actions.new_tensor([loc]), scale, low, low + width).log_prob(actions[:, None]).exp()
    assert torch.trapezoid(density, actions).item() == pytest.approx(1, abs=1e-3)


def test_tanh_normal_samples_follow_the_normal():
    u = ((TanhNormal(torch.tensor([0.3]), 0.5, 0, 4).sample((80_000,)) - 2) / 2).atanh()
    assert [u.mean().item(), u.std().item()] == pytest.approx([0.3, 0.5], abs=0.01)


@pytest.mark.parametrize("draw", ["sample", "rsample"])
def test_own_saturated_samples_are_scored_exactly(draw):
    normal = TanhNormal(torch.full((4000, 1), 20.0), 1.0)
    assert normal.log_prob(getattr(normal, draw)()).mean().item() == pytest.approx(37.195, abs=0.2)


def test_a_sample_changed_in_place_is_scored_as_it_now_is():
    normal = TanhNormal(torch.zeros(2), 1.0)
    assert normal.log_prob(normal.sample().zero_()).item() == pytest.approx(-math.log(2 * math.pi))


def test_a_plain_sample_gives_the_score_function_gradient():
    loc = torch.zeros(3, requires_grad=True)
    normal = TanhNormal(loc, 1.0)
    action = normal.sample()
    torch.testing.assert_close(torch.autograd.grad(normal.log_prob(action), loc)[0], action.atanh())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_actions_stay_within_the_bounds_and_are_finite_on_them(dtype):
    low = torch.randn(100).to(dtype)
    high = low + torch.rand(100).to(dtype) + 0.1
    loc = torch.tensor([[-50], [50]], dtype=dtype).repeat(1, 100).requires_grad_()
    bounds = torch.stack([low, high]).requires_grad_()
    normal, delta = TanhNormal(loc, 1.0, low, high), TanhDelta(loc, low, high)
    for distribution in (normal, delta):
        action, log_prob = distribution.sample(), distribution.log_prob(bounds)
        assert ((low <= action) & (action <= high)).all()
        assert action.dtype == log_prob.dtype == dtype
        assert log_prob.isfinite().all()
    assert torch.stack(torch.autograd.grad(normal.log_prob(bounds).sum(), [loc, bounds])).isfinite().all()
    assert delta.log_prob(bounds).tolist() == [0, 0]


def test_tanh_delta_has_one_action():
    delta = TanhDelta(torch.tensor([0.5, 0]).atanh().requires_grad_(), 0, 4)
    torch.testing.assert_close(delta.rsample((2,)), torch.tensor([[3.0, 2], [3, 2]]))
    assert delta.mean.requires_grad and not delta.sample().requires_grad
    assert delta.log_prob(torch.tensor([[3.0, 2], [3, 2.01]])).exp().tolist() == [1, 0]


def everything(x, y, generator=None):
    two_hot = TwoHot(x, ops.two_hot_bins(-2, 2, 3, dtype=x.dtype, device=x.device))
    normal, delta = TanhNormal(x, y.exp(), -2.0, 3.0), TanhDelta(x, -2.0, 3.0)
    action = normal.rsample(generator=generator)
    return (
        *(two_hot.mean, two_hot.log_prob(y[..., 0]), two_hot.sample(generator=generator)),
        *(action, normal.log_prob(action), normal.log_prob(y.tanh()), delta.rsample(), delta.log_prob(y)),
    )


def test_gradients_match_finite_differences_given_a_generator():
    x, y = (torch.randn(2, 1, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda x, y: everything(x, y, torch.Generator().manual_seed(0)), (x, y))


def test_compiles_without_graph_breaks_or_host_reads():
    for batch in (4, 5):  # the second size is compiled as a dynamic shape
        x, y = torch.randn(2, batch, 3)
        with torch.random.fork_rng():
            compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")(x, y)
        torch.testing.assert_close(compiled, everything(x, y))
    assert all(out.is_meta for out in everything(x.to("meta"), y.to("meta")))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: TwoHot(x, torch.arange(4.0)), "bins"),
        (lambda x: TwoHot(x, torch.arange(2.0)).log_prob(x[:, :1]), "shape"),
        (lambda x: TanhNormal(x, x[:, :1]), "scale"),
        (lambda x: TanhNormal(x, 0.0), "scale"),
        (lambda x: TanhNormal(x, 1.0).log_prob(x[0]), "shape"),
        (lambda x: TanhNormal(x, 1.0, 0, math.inf), "finite"),
        (lambda x: TanhDelta(x, 1, 1), "low < high"),
        (lambda x: TanhDelta(x[0, 0]), "scalar"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(TillerError, match=cause):
        call(torch.ones(3, 2))


def test_a_legal_categorical_agrees_with_torchs_own():
    torch.manual_seed(0)
    logits, mask = torch.tensor([[0.0, 1.0, 2.0], [3.0, 0.0, 0.0]]), torch.tensor([[1, 1, 0], [1, 1, 1]]).bool()
    ours = legal_categorical(logits, mask)
    theirs = torch.distributions.Categorical(logits=logits.masked_fill(~mask, -torch.inf))
    drawn = ours.sample((20_000,))
    torch.testing.assert_close(torch.nn.functional.one_hot(drawn).float().mean(0), theirs.probs, atol=0.02, rtol=0)
    for value in (drawn[0], drawn[:4]):
        torch.testing.assert_close(ours.log_prob(value), theirs.log_prob(value))
    torch.testing.assert_close(ours.expand((4, 2)).entropy(), theirs.expand((4, 2)).entropy())
    torch.testing.assert_close(torch.distributions.kl_divergence(ours, theirs), torch.zeros(2))
