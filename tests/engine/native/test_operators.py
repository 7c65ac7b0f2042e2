"""Each lowered operator against torch, on seeded shapes, strides, broadcasting and special values."""

import math
import os
import random

import pytest
import torch
from compiled import assert_like_torch, compiled, left_to_torch
from torch.nn import functional as f

from tiller.engine.native.builder import RULES

SEEDS = range(int(os.environ.get("TILLER_TEST_SEEDS", "2")))
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 1e-30, 100.0, -100.0]
aten = torch.ops.aten


def scattered(rng, shape, special=False, dtype=torch.float32):
    """Random values whose axes lie in a random order in memory, some with gaps."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 2]) for _ in shape]
    whole = torch.randn([shape[axis] * steps[axis] + 1 for axis in order], dtype=dtype)
    if special:
        whole = torch.tensor(SPECIAL, dtype=dtype)[torch.randint(10, whole.shape)].where(whole.abs() > 1.5, whole * 2)
    whole = whole.permute([order.index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(1, None, step) for step in steps)]


def inputs(seed, special=True, dtype=torch.float32):
    """x, and a y that broadcasts to it. Even seeds are dense, as most tensors are."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.sample([rng.randint(2, 5), rng.randint(9, 20), rng.randint(17, 40)], 3)
    x = scattered(rng, shape, special, dtype)
    y = scattered(rng, [size if seed % 2 == 0 else rng.choice([1, size]) for size in shape], special, dtype)
    return (x.contiguous(), y.contiguous()) if seed % 2 == 0 else (x, y)


def with_gradient(function):
    def both(x, y):
        x = x.detach().requires_grad_()
        result = function(x)
        return result, torch.autograd.grad(result, x, result.detach() * 0.5 + 1)[0]

    return both


UNARY = "neg abs sign reciprocal rsqrt sqrt exp expm1 log log1p tanh atanh sigmoid erf sin cos floor ceil round"
BINARY = "add sub mul div maximum minimum eq ne lt le gt ge logical_and logical_or"
ACTIVATIONS = (f.relu, torch.tanh, torch.sigmoid, f.silu, f.softplus, f.logsigmoid, f.leaky_relu)
POINTWISE = {
    **{name: lambda x, y, name=name: getattr(x, name)() for name in UNARY.split()},
    **{name: lambda x, y, name=name: getattr(x, name)(y) for name in BINARY.split()},
    **{each.__name__: with_gradient(each) for each in ACTIVATIONS},
    **{f"pow {n}": lambda x, y, n=n: x.abs() ** n for n in (0, 1, 2, 3, 0.5, -1, -0.5, -2, 1.7)},
    "softshrink": with_gradient(lambda x: f.softshrink(x.nan_to_num(0, math.inf))),  # Torch varies on NaN.
    "gelu": with_gradient(lambda x: f.gelu(x.clamp(-9, 9))),
    "numbers": lambda x, y: (2 - x, x.add(y, alpha=3), 2**x, x > 0.5, x.sgn(), x.isnan(), x.logical_not()),
    "addcmul": lambda x, y: (x.addcmul(y, y, value=0.5), x.addcdiv(x, y, value=2)),
    "lerp": lambda x, y: [x.clamp(-9, 9).lerp(y.clamp(-9, 9), weight) for weight in (0.1, 0.9, y.sigmoid())],
    "clamp": lambda x, y: (x.clamp(-1, 2), x.clamp(max=0), x.clamp(min=y), x.clamp_min(0), x.clamp_max(y)),
    "where": lambda x, y: (x.where(y > 0, y), x.masked_fill(y > 0, -math.inf), x.where(y > 0, 3)),
    "nan_to_num": lambda x, y: (x.nan_to_num(), x.nan_to_num(1, 2, 3)),
    "masks": lambda x, y: ((x > 0) & (y > 0), (x > 0) | ~(y > 0), (x > 0) ^ (y > 0), (x > 0) + (y > 0), x.bool()),
    "integers": lambda x, y: (
        (n := x.nan_to_num(0, 9, -9).long()) * 3 - 1,
        n.abs(),
        ~n,
        n / 2,
        n > 0.5,
        n.to(torch.int8),
    ),
    "types": lambda x, y: (x.double() * y, x * torch.tensor(2.0).double(), (x > 0) * y, x.bfloat16().float()),
    "fills": lambda x, y: (
        x.new_zeros(3),
        torch.ones_like(x),
        torch.full((2, 3), 7),
        x.new_full((), 1.5),
        x.new_ones(2),
    ),
    "in place": lambda x, y: (x.clone().mul_(y).add_(1).clamp_(min=0), x.clone().zero_(), torch.empty_like(x).copy_(y)),
    "part in place": lambda x, y: ((z := x + 1), z[1].neg_(), z[:, ::2].fill_(2), z * 2),
}


def along_each_axis(function):
    return lambda x, y: [leaf for axis in range(3) for leaf in _leaves(function(x, axis))]


def _leaves(result):
    return result if isinstance(result, tuple) else [result]


REDUCTIONS = {
    **{name: along_each_axis(getattr(torch, name)) for name in ("sum", "amax", "min", "argmax", "logsumexp")},
    "whole": lambda x, y: (x.sum(), x.mean(), x.max(), x.amin(), x.norm(), x.sum((0, 2), keepdim=True), x.argmin(1)),
    "truth": lambda x, y: ((x > 2).any(1), (x > -2).all(2), (x > 0).all(), (x > 0).sum(1), aten._is_all_true(x > 0)),
    "spread": lambda x, y: (x.var(0), x.std(), *torch.var_mean(x.nan_to_num(0, 0, 0), 1, correction=0), x.std(2)),
    "softmax": lambda x, y: (*with_gradient(lambda x: x.softmax(2))(x, y), x.softmax(0)),
    "log_softmax": lambda x, y: (*with_gradient(lambda x: x.log_softmax(1))(x, y), x.log_softmax(2)),
}


def layer_norm(x, y):
    x, weight, bias = (each.detach().clone().requires_grad_() for each in (x, x[0, 0], x[1, 1]))
    result = f.layer_norm(x, x.shape[-1:], weight, bias) + f.layer_norm(x, x.shape[-2:])
    return result, *torch.autograd.grad(result, (x, weight, bias), y.expand_as(x))


def picks(x, axis, *shape):
    return (torch.arange(math.prod(shape)) * 7).clamp(max=20).sub(9).abs().clamp(max=x.shape[axis] - 1).view(shape)


MOVES = {
    "cat": lambda x, y: (torch.cat([x, x[:, :0], x[:, 1:].double()], 1), torch.stack([x, -x], -1), torch.stack([x, x])),
    "slices": with_gradient(lambda x: x[1, 1::2, -2:]),
    "pad": lambda x, y: f.pad(x, (1, 2, -1, 0), value=3.0),
    "flip": lambda x, y: (x.flip(0, 2), x.repeat(2, 1, 2, 1), x.triu(1), torch.arange(1, 2, 0.25)),
    "gather": with_gradient(lambda x: x.gather(1, picks(x, 1, 2, 3, 2))),
    "index_select": with_gradient(lambda x: x.index_select(2, picks(x, 2, 5))),
    "index": lambda x, y: (
        x[picks(x, 0, 2, 3)],
        x[:, picks(x, 1, 4) - x.shape[1]],
        x[picks(x, 0, 3, 1), picks(x, 1, 2)],
    ),
    "embedding": with_gradient(lambda x: f.embedding(picks(x, 1, 2, 4), x[0])),
    "scatter": lambda x, y: (x.scatter(0, picks(x, 0, 1, 2, 2), 5.0), f.one_hot(picks(x, 1, 6), x.shape[1])),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_pointwise_operators(seed):
    assert_like_torch(POINTWISE, *inputs(seed))


@pytest.mark.parametrize("seed", SEEDS)
def test_reductions(seed):
    x, y = inputs(seed)
    # Specials in every row would make every result NaN.
    x = x.where(torch.rand(x.shape) < 0.05, x.nan_to_num(1, 2, 3).clamp(-4, 4)) if seed % 2 else x.nan_to_num(1, 2, 3)
    assert_like_torch(REDUCTIONS, x, y, rtol=1e-4, atol=2e-4)


@pytest.mark.parametrize("seed", SEEDS)
def test_moves_and_layer_norm(seed):
    assert_like_torch(MOVES | {"layer_norm": layer_norm}, *inputs(seed, special=False), rtol=1e-4, atol=1e-4)


def test_doubles_keep_their_precision():
    cases = {name: POINTWISE[name] for name in ("exp", "log1p", "silu", "lerp", "pow 1.7")}
    assert_like_torch(cases | {"spread": REDUCTIONS["spread"]}, *inputs(1, dtype=torch.float64), rtol=1e-12, atol=1e-13)


def test_float_functions_are_right_over_the_whole_range():
    sizes = torch.logspace(-44, 38, 4001, dtype=torch.float64).float()
    x = torch.cat([sizes, -sizes, torch.linspace(-110, 110, 4001), torch.linspace(-1, 1, 4001)])
    names = ("exp", "expm1", "log", "log1p", "tanh", "erf")
    program, _ = compiled(lambda x: [getattr(x, name)() for name in names], x)
    program.run()
    for name, ours in zip(names, program.outputs, strict=True):
        exact = getattr(x.double(), name)().float()
        torch.testing.assert_close(
            ours, exact, rtol=1e-6, atol=1e-44, equal_nan=True, msg=lambda text, n=name: n + text
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_products(seed):
    rng, cases = random.Random(seed), {}
    torch.manual_seed(seed)
    sizes = [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 14, 16, 17, 31, 33, 64, 70, 130, 300]
    for number in range(150):
        rows, columns, depth = (rng.choice(sizes) for _ in range(3))
        a, b, bias, gate = (
            scattered(rng, shape) if number % 3 == 0 else torch.randn(shape[::-1]).permute(2, 1, 0)[:2]
            for shape in ((2, rows, depth), (2, depth, columns), (2, 1, columns), (2, rows, columns))
        )
        a, b = (rng.choice([each, each.contiguous(), each.mT.contiguous().mT]) for each in (a, b))
        a[0, 0, 0] = rng.choice([math.nan, 1.0])
        cases[f"{rows}x{depth}x{columns}, number {number}"] = rng.choice(
            [
                lambda a=a, b=b: (a[0] @ b[0], a[1] @ b[1, :, 0], a[1, 0] @ b[1, :, 0]),
                lambda a=a, b=b: (a @ b).mT.contiguous(),
                lambda a=a, b=b, bias=bias: bias[0, 0].contiguous().addmm(a[0], b[0]).relu(),
                lambda a=a, b=b, bias=bias: bias.contiguous().baddbmm(a, b).relu_(),
                lambda a=a, b=b, gate=gate: gate.baddbmm(a, b, beta=0.5, alpha=2),
                lambda a=a, b=b, gate=gate: aten.threshold_backward(a @ b, gate.contiguous(), 0),
            ][: 6 if number % 5 == 0 else 4]
        )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiller.engine.native.program._is_for_torch", lambda multiplications: False)
        assert_like_torch(cases, rtol=1e-4, atol=1e-4)


def test_wide_products_can_go_to_torch_and_its_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    wide, narrow = torch.randn(256, 256), torch.randn(256, 8)
    program, expected = compiled(lambda: [(wide @ wide).relu() @ narrow])
    program.run()
    assert left_to_torch(program) == ["aten.mm.default"]
    torch.testing.assert_close(program.outputs, expected, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adam_and_operators_on_lists(kind):
    torch.manual_seed(0)
    weights = [torch.randn(shape, requires_grad=True) for shape in ((), (5,), (33, 7))]
    targets, optimizer = [torch.randn_like(each) for each in weights], kind(weights, 0.1, fused=True)

    def step():
        optimizer.zero_grad()
        sum(each.sin().sum() for each in weights).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        with torch.no_grad():
            torch._foreach_lerp_(targets, weights, 0.25)
            torch._foreach_addcmul_(targets, weights, torch._foreach_sqrt(torch._foreach_mul(targets, targets)), 2)
        return [*weights, *targets, *(each for state in optimizer.state.values() for each in state.values())]

    step()
    assert_like_torch({"step": step})


@pytest.mark.parametrize("index", [-4, 3, 2**40])
@pytest.mark.parametrize("pick", [lambda x, at: x[at], lambda x, at: x.index_add(0, at, x[:1])])
def test_an_index_out_of_range_is_an_error(pick, index):
    at = torch.tensor([1])
    program, _ = compiled(lambda x: [pick(x, at)], torch.randn(3, 2))
    at.fill_(index)
    with pytest.raises(IndexError):
        program.run()


def test_an_operator_that_it_lacks_runs_in_torch_within_the_replay():
    x = torch.randn(4, 5)
    program, _ = compiled(lambda x: [(x * 2).sort(1).values.cumsum(0).half().float() + 1], x)
    x.normal_()
    program.run()
    assert "aten.sort.default" in left_to_torch(program)
    torch.testing.assert_close(program.outputs[0], (x * 2).sort(1).values.cumsum(0).half().float() + 1)


def test_every_rule_names_a_real_operator():
    assert [name for name in RULES if not hasattr(aten, name) and not hasattr(aten, f"{name}_")] == []
