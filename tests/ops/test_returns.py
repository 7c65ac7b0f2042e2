import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller import ops
from tiller.core.errors import TillerError

numbers, fractions = st.floats(-10, 10), st.floats(0, 1)
flags = st.sampled_from([False, False, False, True])


def sequences(*fields):
    """Lists of steps whose lengths spread evenly, since short and long ones are summed differently."""
    return st.integers(1, 70).flatmap(lambda size: st.lists(st.tuples(*fields), min_size=size, max_size=size))


rollouts = sequences(numbers, numbers, numbers, flags, flags)


def columns(rollout):
    """Rewards, values, next values, terminated and truncated."""
    *floats, terminated, truncated = torch.tensor(rollout, dtype=torch.float64).T
    return *floats, terminated.bool(), truncated.bool()


def rest_of_episode(rollout, start):
    stop = next((t + 1 for t in range(start, len(rollout)) if any(rollout[t][3:])), len(rollout))
    return rollout[start:stop]


@given(rollouts, fractions)
def test_returns_to_go_match_a_loop(rollout, gamma):
    rewards, _, _, terminated, truncated = columns(rollout)
    expected = [
        sum(gamma**k * step[0] for k, step in enumerate(rest_of_episode(rollout, t))) for t in range(len(rollout))
    ]
    assert ops.returns_to_go(rewards, terminated | truncated, gamma=gamma).tolist() == pytest.approx(expected, abs=1e-9)


@given(rollouts, fractions, fractions)
def test_gae_matches_a_loop(rollout, gamma, lam):
    expected = [
        sum(
            (gamma * lam) ** k * (reward + (0 if ended else gamma * after) - value)
            for k, (reward, value, after, ended, _) in enumerate(rest_of_episode(rollout, t))
        )
        for t in range(len(rollout))
    ]
    assert ops.gae(*columns(rollout), gamma=gamma, lam=lam).advantages.tolist() == pytest.approx(expected, abs=1e-9)


@given(rollouts, fractions, st.integers(1, 80))
def test_n_step_returns_match_a_loop(rollout, gamma, n):
    rewards, _, next_values, terminated, truncated = columns(rollout)
    result = ops.n_step_return(rewards, next_values, terminated, truncated, n=n, gamma=gamma)
    partial = ops.n_step_rewards(rewards, terminated, truncated, n=n, gamma=gamma)
    for t in range(len(rollout)):
        window = rest_of_episode(rollout, t)[:n]
        total = sum(gamma**k * step[0] for k, step in enumerate(window))
        discount = 0 if window[-1][3] else gamma ** len(window)
        assert [part[t].item() for part in partial] == pytest.approx([total, len(window), discount], abs=1e-9)
        assert result.returns[t].item() == pytest.approx(total + discount * window[-1][2], abs=1e-9)


@given(sequences(numbers, numbers, fractions), fractions)
def test_lambda_returns_match_a_loop(steps, lam):
    expected = [steps[-1][1]]
    for reward, after, continues in reversed(steps):
        expected.insert(0, reward + continues * ((1 - lam) * after + lam * expected[0]))
    result = ops.lambda_return(*torch.tensor(steps, dtype=torch.float64).T, lam=lam)
    assert result.tolist() == pytest.approx(expected[:-1], abs=1e-9)


def test_a_shift_counts_once_per_reward():
    assert ops.returns_to_go(torch.ones(3), torch.tensor([False, False, True]), shift=-1).tolist() == [0, 0, 0]


def test_a_million_steps_are_summed_exactly():
    step = torch.arange(1_000_000)
    returns = ops.returns_to_go(torch.ones(len(step), dtype=torch.float64), step % 1000 == 999)
    assert torch.equal(returns, (1000 - step % 1000).double())


def test_a_long_rollout_is_differentiable_and_compiles():
    torch.manual_seed(0)
    inputs = [torch.rand(2, 37, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(lambda *x: ops.lambda_return(*x, lam=0.9), inputs, fast_mode=True)
    compiled = torch.compile(ops.lambda_return, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs, lam=0.9), ops.lambda_return(*inputs, lam=0.9))


ESTIMATORS = {
    "returns_to_go": lambda r, v, done: ops.returns_to_go(r, done, gamma=0.9),
    "lambda_return": lambda r, v, done: ops.lambda_return(r, v, 0.9 * ~done, lam=0.8),
    "gae": lambda r, v, done: ops.gae(r, r, v, done, done, gamma=0.9, lam=0.8).advantages,
    "n_step_return": lambda r, v, done: ops.n_step_return(r, v, done, done, n=3, gamma=0.9).returns,
}


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
@pytest.mark.parametrize("estimate", ESTIMATORS.values(), ids=ESTIMATORS)
def test_nothing_after_a_termination_reaches_back(estimate, poison):
    for end in range(36):
        rewards, next_values, done = torch.ones(37), torch.ones(37), torch.arange(37) == end
        clean = estimate(rewards, next_values, done)
        rewards[end + 1 :] = next_values[end:] = poison
        assert torch.equal(estimate(rewards, next_values, done)[: end + 1], clean[: end + 1])


@pytest.mark.parametrize("estimate", ESTIMATORS.values(), ids=ESTIMATORS)
def test_shapes_are_checked_and_an_empty_rollout_passes(estimate):
    done = torch.zeros(3, dtype=torch.bool)
    with pytest.raises(TillerError, match=r"\(3, 1\).*\(3,\)"):
        estimate(torch.ones(3, 1), torch.ones(3), done)
    with pytest.raises(TillerError, match="floating"):
        estimate(torch.arange(3), torch.ones(3), done)
    with pytest.raises(TillerError, match="time"):
        estimate(torch.ones(()), torch.ones(()), done[0])
    assert estimate(torch.ones(0), torch.ones(0), done[:0]).shape == (0,)


def test_bad_settings_are_refused():
    rewards, done = torch.ones(3), torch.zeros(3, dtype=torch.bool)
    with pytest.raises(TillerError, match="gamma"):
        ops.returns_to_go(rewards, done, gamma=1.1)
    with pytest.raises(TillerError, match="n must"):
        ops.n_step_rewards(rewards, done, done, n=0, gamma=0.9)
