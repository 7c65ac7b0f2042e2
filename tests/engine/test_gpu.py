import numpy as np
import pytest
import torch
from tiny_runs import CASES, QUIET, as_if_killed, assert_same_tensors

import tiller
from tiller.training import build_phases

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


def train(name, log, out, **options):
    config, given = CASES[name]
    given = given | ({"data": log} if "data" in given else {})
    return tiller.train(config, out=out, preset="none", device="cuda", **given, **QUIET, **options)


@pytest.mark.parametrize("name", CASES)
def test_graphs_train_as_plain_updates_do_and_resume(name, log, tmp_path, caplog):
    graphed = train(name, log, tmp_path / "graphed", keep_checkpoints=99, engine="native")
    assert "cannot be replayed" not in caplog.text
    resumed = tiller.resume(as_if_killed(graphed, 2, tmp_path / "cut"), env=graphed.config["env"], progress=False)
    assert_same_tensors(graphed, resumed, atol=1e-4)
    assert_same_tensors(graphed, train(name, log, tmp_path / "plain", engine="torch"), atol=1e-4)


def test_logs_too_large_for_the_card_train_alike(log, tmp_path, monkeypatch):
    resident = train("bc", log, tmp_path / "resident")
    monkeypatch.setattr(build_phases, "_placed", lambda data, device: data)
    assert_same_tensors(resident, train("bc", log, tmp_path / "streamed"))


def test_a_policy_from_a_gpu_acts_alike_on_the_cpu(log, tmp_path):
    policy, observation = tiller.load_policy(train("dt", log, tmp_path)), log.observations[0]
    on_cpu = tiller.Actor(policy)(observation)
    np.testing.assert_allclose(tiller.Actor(policy.cuda())(observation), on_cpu, atol=1e-4)
