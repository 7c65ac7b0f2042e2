import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from safetensors.torch import load_file
from tiny_runs import CASES, QUIET, as_if_killed, assert_same_tensors, timeless

import tiller
from tiller import TillerError
from tiller.core.distributed import collectives
from tiller.training.distributed import data_parallel

pytestmark = pytest.mark.xdist_group("two ranks")
TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def launch(*given, options=()):
    script, variables = Path(__file__).with_name("on_two_ranks.py"), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    variables["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2] / "helpers"), *sys.path])
    done = subprocess.run(
        [*TORCHRUN, *options, script, *given], capture_output=True, text=True, env=variables, timeout=500
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    tiller.collect("random", lambda: gym.make("Pendulum-v1", max_episode_steps=5), episodes=3, to=out / "log")
    tiller.train(CASES["bc"][0], data=out / "log", updates=12, out=out / "alone", **QUIET)
    config, given = CASES["odt"]
    early = {"data": out / "log", "out": out / "odt-alone", "callbacks": [lambda event: True]}
    manifest = tiller.train(config, **given | early, **QUIET).checkpoints[0] / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"finished": true', '"finished": false'))
    launch(out)
    return out


def test_every_check_passes_on_both_ranks(out):
    for rank in (0, 1):
        outcomes = json.loads((out / f"outcomes-{rank}.json").read_text())
        assert len(outcomes) == 12 + len(CASES)
        assert not any(outcomes.values()), "\n".join(f"{name}: {fault}" for name, fault in outcomes.items() if fault)


def test_a_dead_rank_stops_the_other_and_the_restart_ends_as_if_none_had_died(out):
    assert "Another rank has died" in launch(out, "die", options=["--max-restarts=1"])
    whole, restarted = tiller.Run(out / "bc"), tiller.Run(out / "restarted")
    assert [(start["step"], start["hardware"]["ranks"]) for start in restarted.provenance] == [(0, 2), (5, 2)]
    assert timeless(restarted) == timeless(whole)
    assert_same_tensors(whole, restarted)


def test_a_restart_does_not_take_over_another_commands_run(out, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
    with pytest.raises(TillerError, match="already in use"):
        tiller.train(CASES["bc"][0], data=out / "log", updates=12, seed=7, out=out / "bc", **QUIET)


def test_one_process_loads_what_two_saved(out):
    names = load_file(tiller.Run(out / "dt").checkpoints[-1] / "agent.safetensors").keys()
    assert tiller.resume(out / "dt-cut", updates=14, progress=False).metrics[-1]["step"] == 14
    assert names == load_file(tiller.Run(out / "dt-cut").checkpoints[-1] / "agent.safetensors").keys()
    with pytest.raises(TillerError, match="divided among 2 ranks, not 1"):
        tiller.resume(out / "sac", env_steps=60)
    later = tiller.train(CASES["sac"][0], init=out / "sac", env="Pendulum-v1", env_steps=12, out=out / "later", **QUIET)
    weights = [tiller.load_policy(run).net.layers[0].weight for run in (out / "sac", later)]
    torch.testing.assert_close(*weights, atol=0.01, rtol=0)


def test_a_restart_that_torchrun_does_not_count_carries_on(log, tmp_path, monkeypatch):
    given = {"data": log, "updates": 12, "keep_checkpoints": 99, **QUIET}
    whole = tiller.train(CASES["bc"][0], out=tmp_path / "whole", **given)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "0")  # As it stays when a host joins.
    restarted = tiller.train(CASES["bc"][0], out=as_if_killed(whole, 2, tmp_path / "cut"), **given)
    assert [start["step"] for start in restarted.provenance] == [0, 4]
    assert_same_tensors(whole, restarted)


@pytest.mark.parametrize("other", ["ours", "another"])
def test_two_ranks_on_one_gpu_are_told_so(other, monkeypatch):
    gpu = torch.device("cuda", 0)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(data_parallel, "resolve_device", lambda name: gpu)
    monkeypatch.setattr(data_parallel, "init_distributed", lambda device: SimpleNamespace(rank=0, device=gpu))
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "nccl")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="ours"))
    monkeypatch.setattr(collectives, "together", contextlib.nullcontext)
    monkeypatch.setattr(collectives, "all_gather_object", lambda own: [own, (own[0], other)])
    refused = pytest.raises(TillerError, match="ranks 0, 1 share one GPU")
    with refused if other == "ours" else contextlib.nullcontext(), data_parallel.process_group("cuda"):
        assert other == "another"
