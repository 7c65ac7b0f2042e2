import functools

import pytest
import torch
from tiny_runs import CASES, QUIET, assert_same_tensors

import tiller


@pytest.mark.parametrize("name", ["td3", "trpo"])
def test_compiled_updates_train_as_plain_ones_do(name, tmp_path, monkeypatch):
    graphs = []  # A backend that needs no compiler.
    monkeypatch.setattr(
        torch, "compile", functools.partial(torch.compile, backend=lambda graph, _: graphs.append(1) or graph)
    )
    config, given = CASES[name]
    runs = [
        tiller.train(config, compile=on, out=tmp_path / str(on), preset="none", **given, **QUIET)
        for on in (False, True)
    ]
    assert graphs
    assert_same_tensors(*runs, atol=1e-3)
