import pytest
import torch

import tiller
from tiller import TillerError
from tiller.training import setup


def train(folder, hidden=(4,), **options):
    (folder / "log.csv").write_text("obs,action,reward,terminal\n0.5,0.5,1,0\n-0.5,-0.5,1,1\n")
    config = tiller.agents.BCConfig(hidden=hidden)
    return tiller.train(config, data=folder / "log.csv", updates=1, out=folder / "run", progress=False, **options)


def test_on_a_mac_auto_trains_a_csv_on_the_cpu_and_mps_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(setup, "resolve_device", lambda name: torch.device("mps"))
    with pytest.raises(TillerError, match="float64, which mps lacks"):
        train(tmp_path, device="mps")
    assert train(tmp_path, device="auto").provenance[0]["hardware"]["device"] == "cpu"


def test_cudnn_is_deterministic_during_a_run_and_is_then_put_back(tmp_path, monkeypatch):
    cudnn, seen = torch.backends.cudnn, []
    monkeypatch.setattr(cudnn, "benchmark", True)
    train(tmp_path, callbacks=[lambda event: seen.append((cudnn.deterministic, cudnn.benchmark))])
    assert [*seen, (cudnn.deterministic, cudnn.benchmark)] == [(True, False), (False, True)]


def test_networks_that_could_be_built_but_not_trained_are_refused(tmp_path, monkeypatch):
    # 1,000 x 1,000 weights take 4 MB, and 16 MB with their gradients and Adam's moments.
    monkeypatch.setattr("os.sysconf", lambda name: 1000 if name == "SC_PAGE_SIZE" else 15_000, raising=False)
    with pytest.raises(TillerError, match="Training these networks needs"):
        train(tmp_path, hidden=(1000, 1000))
    assert train(tmp_path, hidden=(900, 900)).checkpoints
