import numpy as np
import pytest
import torch

import tiller
from tiller.agents import BCConfig
from tiller.core import Box, Setup
from tiller.data import from_steps, make_sampler

# Ten episodes of two steps. The action is the episode's return, so it tells which episodes were cloned.
RETURNS = np.repeat([3.0, 9, 0, 7, 1, 8, 2, 6, 4, 5], 2)
DATA = from_steps(np.zeros((20, 1)), RETURNS[:, None], RETURNS / 2, [0, 1] * 10, action_spec=Box((1,), -1, 10))


@pytest.mark.parametrize(("fraction", "worst_kept"), [(1.0, 0), (0.3, 7), (0.25, 7), (0.7, 3), (0.001, 9)])
def test_best_fraction_keeps_the_best_episodes_rounding_up(fraction, worst_kept):
    agent = BCConfig(hidden=(4,), best_fraction=fraction).build(Setup(specs=DATA.specs, updates=1))
    batch = make_sampler(DATA, agent.sampling, torch.Generator().manual_seed(0)).sample()
    assert batch.action.unique().tolist() == list(range(worst_kept, 10))


@pytest.mark.parametrize(("fraction", "mean_action"), [(1.0, 4.5), (0.3, 8)])
def test_the_policy_takes_the_mean_action_of_those_episodes(fraction, mean_action, tmp_path):
    config = BCConfig(hidden=(8,), learning_rate=3e-2, best_fraction=fraction)
    run = tiller.train(config, data=DATA, updates=100, out=tmp_path, progress=False)
    assert tiller.Actor(tiller.load_policy(run))(np.zeros(1)).item() == pytest.approx(mean_action, abs=0.2)


@pytest.mark.parametrize("fraction", [0, 1.5])
def test_a_fraction_that_is_no_share_is_refused(fraction):
    with pytest.raises(tiller.TillerError, match="best_fraction"):
        BCConfig(best_fraction=fraction)
