import os
import random

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tiller.core.errors import TillerError
from tiller.core.runtime.seeding import (
    preserve_rng,
    rng_state,
    seed_everything,
    set_rng_state,
    use_deterministic_kernels,
)


def draw():
    return random.gauss(0, 1), np.random.randn(), torch.randn(()).item()


@pytest.mark.parametrize("seed", [0, 2**32 - 1])
def test_seeds_all_three_libraries(seed):
    assert seed_everything(np.int64(seed)) == seed
    generator = torch.Generator().manual_seed(seed)
    expected = random.Random(seed).gauss(0, 1), np.random.RandomState(seed).randn()
    assert draw() == (*expected, torch.randn((), generator=generator).item())
    assert not torch.are_deterministic_algorithms_enabled()


def test_none_draws_a_new_seed_that_repeats_the_run():
    seed, first = seed_everything(None), draw()
    seed_everything(seed)
    assert draw() == first
    assert seed_everything(None) != seed


@pytest.mark.parametrize("seed", [-1, 2**32, 1.5, "1"])
def test_a_bad_seed_changes_nothing(seed):
    with preserve_rng():
        expected = draw()
    with pytest.raises(TillerError, match="seed"):
        seed_everything(seed)
    assert draw() == expected


@given(st.integers(0, 2**32 - 1), st.integers(0, 3))
def test_state_survives_safetensors_with_or_without_a_spare_normal(seed, draws):
    seed_everything(seed)
    for _ in range(draws):
        draw()
    saved = safetensors.torch.save(rng_state())
    expected = [draw() for _ in range(3)]
    set_rng_state({**safetensors.torch.load(saved), "cuda.99": torch.zeros(1)})
    assert [draw() for _ in range(3)] == expected


def test_an_incomplete_state_is_named():
    with pytest.raises(TillerError, match="lacks torch"):
        set_rng_state({key: value for key, value in rng_state().items() if key != "torch"})


def test_preserve_rng_restores_after_an_error():
    with pytest.raises(KeyError), preserve_rng():
        expected = draw()
        raise KeyError
    assert draw() == expected


def test_deterministic_switch(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    use_deterministic_kernels()
    enabled = torch.are_deterministic_algorithms_enabled()
    use_deterministic_kernels(False)
    assert enabled and not torch.are_deterministic_algorithms_enabled()
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
