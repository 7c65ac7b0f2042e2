"""What every tensor function promises, whatever it computes."""

import optree
import pytest
import torch

from tiller import ops


def bins(like):
    return ops.two_hot_bins(-2, 2, 6, spacing="symexp", dtype=like.dtype, device=like.device)


# Each takes floats x and y and a bool mask, all (..., 6).
SMOOTH = {
    "symlog": lambda x, y, m: ops.symlog(x),
    "symexp": lambda x, y, m: ops.symexp(x),
    "geglu": lambda x, y, m: ops.geglu(x),
    "two_hot_encode": lambda x, y, m: ops.two_hot_encode(x, bins(x)),
    "two_hot_decode": lambda x, y, m: ops.two_hot_decode(x, bins(x)),
    "returns_to_go": lambda x, y, m: ops.returns_to_go(x, m, gamma=0.9),
    "lambda_return": lambda x, y, m: ops.lambda_return(x, y, y.sigmoid(), lam=0.9),
    "gae": lambda x, y, m: ops.gae(x, y, y.cos(), m, x > 1, gamma=0.9, lam=0.8),
    "n_step_rewards": lambda x, y, m: ops.n_step_rewards(x, m, x > 1, n=3, gamma=0.9),
    "n_step_return": lambda x, y, m: ops.n_step_return(x, y, m, x > 1, n=3, gamma=0.9),
    "expectile_loss": lambda x, y, m: ops.expectile_loss(x, 0.7),
    "quantile_loss": lambda x, y, m: ops.quantile_loss(x, y.sigmoid(), huber=0.5),
    "advantage_weights": lambda x, y, m: ops.advantage_weights(x, inverse_temperature=2, max_weight=3),
    "masked_mean": lambda x, y, m: ops.masked_mean(x, m),
    "masked_softmax": lambda x, y, m: ops.masked_softmax(x, m),
    "masked_log_softmax": lambda x, y, m: ops.masked_log_softmax(x, m),
    "ornstein_uhlenbeck_step": lambda x, y, m: ops.ornstein_uhlenbeck_step(x, y, theta=0.15, sigma=0.2),
    "conjugate_gradient": lambda x, y, m: ops.conjugate_gradient(lambda v: y.exp() * v, x, iterations=2),
}
STEPPED = {
    "best_index": lambda x, y, m: ops.best_index(x, m),
    "best_one_hot": lambda x, y, m: ops.best_one_hot(x, m),
}
RANDOM = {
    "epsilon_greedy": lambda x, y, m, **g: (ops.epsilon_greedy(x, 0.5, **g), ops.epsilon_greedy(x, 0.5, m, **g)),
    "gumbel_noise": lambda x, y, m, **g: ops.gumbel_noise(x, **g),
    "gumbel_softmax": lambda x, y, m, **g: (ops.gumbel_softmax(x, **g), ops.gumbel_softmax(x, hard=True, **g)),
    "straight_through_categorical": lambda x, y, m, **g: ops.straight_through_categorical(x, 3, **g),
}
ALL = SMOOTH | STEPPED | RANDOM


def inputs(*batch, dtype=torch.float64):
    torch.manual_seed(0)
    return *torch.randn(2, *batch, 6).to(dtype), torch.rand(*batch, 6) < 0.4


def test_every_tensor_function_is_listed():
    functions = {name for name in ops.__all__ if name.islower()}
    assert functions - set(ALL) == {"hessian_vector_product", "target_entropy", "two_hot_bins"}


@pytest.mark.parametrize("name", ALL)
def test_dtype_device_and_inputs_are_kept(name):
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        given = inputs(2, dtype=dtype)
        assert {out.dtype for out in optree.tree_leaves(ALL[name](*given))} <= {dtype, torch.int64}
        torch.testing.assert_close(given, inputs(2, dtype=dtype), rtol=0, atol=0)
    # Meta tensors hold no data, so this also shows that nothing is read back to the host.
    assert all(out.is_meta for out in optree.tree_leaves(ALL[name](*(x.to("meta") for x in given))))


@pytest.mark.parametrize("name", [name for name in SMOOTH | STEPPED if name != "masked_mean"])
def test_rows_of_a_batch_are_independent(name):
    given = inputs(2, 3)
    row = optree.tree_map(lambda out: out[1, 2], ALL[name](*given))
    torch.testing.assert_close(row, ALL[name](*(x[1, 2] for x in given)))


@pytest.mark.parametrize("name", RANDOM)
@pytest.mark.parametrize("batch", [(), (4, 5)])
def test_a_generator_is_the_only_source_of_chance(name, batch):
    given, before = inputs(*batch), torch.get_rng_state()
    first, second = (ALL[name](*given, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_match_finite_differences(name):
    x, y, mask = inputs(2)
    assert torch.autograd.gradcheck(ALL[name], (x.requires_grad_(), y.requires_grad_(), mask))


@pytest.mark.parametrize("name", ALL)
def test_compiles_without_graph_breaks(name):
    compiled = torch.compile(ALL[name], fullgraph=True, backend="aot_eager")
    for batch in (2, 3):  # the second size is compiled as a dynamic shape
        torch.testing.assert_close(compiled(*inputs(batch)), ALL[name](*inputs(batch)))
