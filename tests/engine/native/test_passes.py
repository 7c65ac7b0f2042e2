import random

import pytest
import torch
from compiled import assert_like_torch, compiled

from tiller.engine.native.instructions import Loop, Product


def test_a_chain_is_one_loop_that_stores_only_its_result():
    program, expected = compiled(lambda x: [((x * 2 + 1).tanh() * x).sum(1)], torch.randn(8, 32))
    program.run()
    first = program.instructions[0]
    assert [each.is_stored for each in first.assignments] == [False] * 4 + [True]
    torch.testing.assert_close(program.outputs, expected)


def test_what_nothing_reads_is_dropped_but_a_random_draw_is_not():
    program, _ = compiled(lambda x: [x.exp().sort(), torch.rand(3), x + 1][2:], torch.randn(8))
    assert [type(each).__name__ for each in program.instructions] == ["Call", "Loop"]


def test_a_layer_with_its_relu_and_their_gradients_needs_no_loop_over_the_activations():
    net = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    x = torch.randn(20, 4)
    program, expected = compiled(lambda: torch.autograd.grad(net(x).square().sum(), net[0].weight))
    program.run()
    assert [each.finish for each in program.instructions if isinstance(each, Product)] == [
        "relu",
        "plain",
        "gate",
        "plain",
    ]
    assert all(each.shape in ((), (40,)) for each in program.instructions if isinstance(each, Loop))
    torch.testing.assert_close(program.outputs, expected)


def test_buffers_of_different_times_share_memory():
    def chain(x):
        for _ in range(50):
            x = x @ torch.eye(16)
        return [x]

    program, _ = compiled(chain, torch.randn(1000, 16))
    assert program._memory.nbytes < 3 * 64_000


@pytest.mark.parametrize("seed", range(2))
def test_random_programs_with_aliases_and_writes_in_place_keep_their_order(seed):
    """Fusing moves loops, and planning reuses memory. Either shows if it misses a hazard."""
    torch.manual_seed(seed)

    def case(rng, x):
        pool = [x.clone(), x * 0.5]
        for _ in range(10):
            a, b = rng.choice(pool), rng.choice(pool)
            other = rng.choice([b, b.T, b[rng.randrange(16)], b.mean(rng.randrange(2), keepdim=True), b.amax()])
            if a.untyped_storage() is other.untyped_storage():
                other = other.clone()
            steps = (a.add, a.mul_, a.copy_, a.minimum, lambda other, a=a, b=b: (a @ b / 16).relu())
            pool.append(rng.choice([*steps, lambda other, a=a: [a[::2].neg_(), a.T][1]])(other))
        return rng.sample(pool, 3)

    cases = {number: lambda x, number=number: case(random.Random(100 * seed + number), x) for number in range(12)}
    assert_like_torch(cases, torch.randn(16, 16), rtol=1e-4, atol=1e-4)
