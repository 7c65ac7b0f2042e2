import numpy as np
import pytest
from tiny_runs import QUIET

import tiller
from tiller import TillerError, agents
from tiller.data import from_steps, split


@pytest.fixture
def noise():
    """40 episodes of 2 steps, whose actions can be learned by heart but not predicted. Episode i earns 2i."""
    random, ends = np.random.default_rng(0), np.arange(80) % 2 == 1
    return from_steps(
        random.normal(size=(80, 16)), random.uniform(-1, 1, (80, 1)), np.arange(80) // 2, ends, ends & False
    )


def test_without_an_environment_overfitting_shows_in_the_held_out_loss(noise, tmp_path):
    config = agents.BCConfig(hidden=(64,), batch_size=32, learning_rate=0.01)
    rows = [
        row
        for row in tiller.train(config, data=noise, updates=200, out=tmp_path, **QUIET).metrics
        if "held_out_loss" in row
    ]
    assert [row["step"] for row in rows] == list(range(20, 201, 20))
    assert rows[-1]["loss"] < rows[0]["loss"] and rows[-1]["loss"] + 0.1 < rows[-1]["held_out_loss"]


def test_measuring_does_not_change_training(noise, tmp_path):
    config = agents.IQLConfig(hidden=(8,), batch_size=4)
    runs = [tiller.train(config, data=noise, updates=6, eval_every=n, out=tmp_path / str(n), **QUIET) for n in (1, 6)]
    assert runs[0].metrics[-1] | {"seconds": 0} == runs[1].metrics[-1] | {"seconds": 0}


@pytest.mark.parametrize("large", [False, True])
def test_the_sides_share_out_whole_episodes(noise, large, monkeypatch):
    monkeypatch.setattr(split, "_MOST_COPIED", 0 if large else 10**9)
    kept, held = split.train_validation_split(noise, 0.25, has_env=True)
    assert held.episodes == 10 and sorted([*kept.returns, *held.returns]) == list(range(0, 80, 2))
    assert np.shares_memory(kept.observations, noise.observations) == large == (78 in held.returns)
    np.testing.assert_array_equal(held.observations[::2], noise.observations[held.returns.astype(int)])


def test_nothing_is_held_out_with_an_environment_or_when_told(noise):
    assert (
        split.train_validation_split(noise, None, has_env=True)
        == split.train_validation_split(noise, 0, has_env=False)
        == (noise, None)
    )
    with pytest.raises(TillerError, match="less than one episode"):
        split.train_validation_split(noise, 0.01, has_env=False)


def test_the_share_is_recorded_so_that_a_resumed_run_keeps_it(noise, tmp_path):
    assert tiller.train(agents.BCConfig(), data=noise, updates=1, out=tmp_path, **QUIET).config["held_out"] == 0.05
