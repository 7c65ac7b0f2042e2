"""Tiller against d3rlpy on one thread, with the same data and the same sizes. Run it with `make bench`.

The contenders take turns, and each ratio is the median over the rounds. Tiller's updates are timed through `train`,
sampling, logging and checkpoints included. d3rlpy's are timed as a bare loop of `sample` and `update`.
"""

import argparse
import contextlib
import functools
import io
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch

import tiller
from tiller.core import TransitionSampling, WindowSampling
from tiller.training.hardware import use_threads

with contextlib.redirect_stderr(io.StringIO()):
    import d3rlpy

STEPS, OBSERVATIONS, ACTIONS, EPISODE = 1_000_000, 17, 6, 1000
Timer = Callable[[], float]


def write_log(path: Path) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    arrays = {
        "observations": random.standard_normal((STEPS, OBSERVATIONS), dtype=np.float32),
        "actions": random.uniform(-1, 1, (STEPS, ACTIONS)).astype(np.float32),
        "rewards": random.standard_normal(STEPS, dtype=np.float32),
        "terminals": np.arange(STEPS) % EPISODE == EPISODE - 1,
        "timeouts": np.zeros(STEPS, dtype=bool),
    }
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return arrays


def calls(function: Callable[[], Any], count: int) -> Timer:
    def seconds_a_call() -> float:
        function()
        started = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - started) / count

    return seconds_a_call


def training(config: Any, data: tiller.Dataset, updates: int, precision: Any) -> Timer:
    def seconds_an_update() -> float:
        with tempfile.TemporaryDirectory() as out:
            options = {"precision": precision, "threads": 1, "checkpoint_every": updates, "progress": False}
            rows = tiller.train(config, data=data, updates=updates, out=out, **options).metrics
        first, last = rows[len(rows) // 10], rows[-1]
        return (last["seconds"] - first["seconds"]) / (last["updates"] - first["updates"])

    return seconds_an_update


def acting(act: Callable[[np.ndarray, float], Any]) -> Timer:
    return calls(functools.partial(act, np.zeros(OBSERVATIONS, dtype=np.float32), 0.0), 200)


def workloads(arrays: dict[str, np.ndarray], data: tiller.Dataset, folder: Path) -> dict[str, tuple[Timer, Timer]]:
    with contextlib.redirect_stdout(io.StringIO()):
        buffer = d3rlpy.dataset.MDPDataset(**arrays)
    iql = d3rlpy.algos.IQLConfig().create()
    narrow = d3rlpy.models.VectorEncoderFactory([128], exclude_last_activation=True)
    clipped = d3rlpy.optimizers.AdamWFactory(weight_decay=1e-4, clip_grad_norm=0.25)
    dt = d3rlpy.algos.DecisionTransformerConfig(encoder_factory=narrow, optim_factory=clipped).create()
    for peer in (iql, dt):
        peer.build_with_dataset(buffer)
    transitions = functools.partial(buffer.sample_transition_batch, 256)
    windows = functools.partial(buffer.sample_trajectory_batch, 64, 20)
    updates = {
        "IQL": (calls(lambda: iql.update(transitions()), 60), tiller.agents.IQLConfig(), 300),
        "DT": (calls(lambda: dt.update(windows()), 5), tiller.agents.DTConfig(), 12),
    }
    table = {
        f"{name} update, {precision}": (theirs, training(config, data, count, precision))
        for (name, (theirs, config, count)), precision in itertools.product(updates.items(), ("auto", "fp32"))
    }
    for name, theirs, request in (
        ("Sample 256 transitions", transitions, TransitionSampling(batch_size=256, gamma=0.99)),
        ("Sample 64 windows", windows, WindowSampling(batch_size=64, length=20)),
    ):
        table[name] = calls(theirs, 50), calls(tiller.data.make_sampler(data, request).sample, 1000)
    full_context = tiller.agents.DTConfig(acting_context=20)  # As d3rlpy acts. The default is shorter.
    run = tiller.train(full_context, data=data, updates=1, out=folder / "dt", progress=False)
    table["DT action"] = acting(dt.as_stateful_wrapper(100.0).predict), acting(tiller.Actor(tiller.load_policy(run)))
    return table


def peak_megabytes(agent: str, log: Path) -> float:
    """Of a whole `tiller train` process. Linux only: `ru_maxrss` would count this large parent too."""
    script = "import sys, tiller.cli; tiller.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    flags = ["--data", str(log), "--updates", "20", "--threads", "1", "--out", str(log.parent / f"memory-{agent}")]
    status = subprocess.run(
        [sys.executable, "-c", script, "train", agent, *flags], capture_output=True, text=True, check=True
    )
    return int(status.stdout.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the workloads whose name holds this text")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, use_threads(1):
        log = Path(folder) / "log.hdf5"
        table = workloads(write_log(log), tiller.load_dataset(log), Path(folder))
        kernels = f"auto is {tiller.nn.choose_kernel('auto')}, fp32 is {tiller.nn.choose_kernel('fp32')}"
        print(f"torch {torch.__version__}, d3rlpy {d3rlpy.__version__}; {kernels}")
        print(f"{'':24}{'d3rlpy ms':>10}{'Tiller ms':>11}  ratio (range)")
        for name in (name for name in table if options.only in name):
            rounds = [[timer() for timer in table[name]] for _ in range(options.rounds)]
            theirs, ours = (1000 * statistics.median(column) for column in zip(*rounds, strict=True))
            ratios = [peer / own for peer, own in rounds]
            spread = f"({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{name:24}{theirs:10.3f}{ours:11.3f}  {statistics.median(ratios):.2f} {spread}", flush=True)
        if sys.platform == "linux" and options.only in "memory":
            for agent in ("iql", "dt"):
                print(f"Peak memory, {agent} on {STEPS:,} transitions: {peak_megabytes(agent, log):.0f} MB")


if __name__ == "__main__":
    main()
