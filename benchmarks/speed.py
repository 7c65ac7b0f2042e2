"""Tiller against its peers, on the workloads of `contenders`. Run it with `make bench`. Linux only.

Each library has a process of its own, held to as many cores as threads. They take turns, and each ratio is the median
over the rounds.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import importlib.metadata
import multiprocessing
import os
import statistics
from collections.abc import Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

from contenders import Timer

PEERS: dict[str, tuple[Any, ...]] = {  # A module, and the arguments for its functions.
    "d3rlpy": ("with_d3rlpy",),
    "TorchRL eager": ("with_torchrl", False),
    "TorchRL compiled": ("with_torchrl", True),
    "SB3": ("with_baselines", "stable_baselines3"),
    "SBX": ("with_baselines", "sbx"),
    "plain layers": ("with_tiller", "plain"),
}
ALL_OFFLINE = ("d3rlpy", "TorchRL eager", "TorchRL compiled", "plain layers")
TRAINING = {
    "iql": ALL_OFFLINE,
    "td3bc": ("d3rlpy",),
    "cql": ("d3rlpy",),
    "dt": ALL_OFFLINE,
    "sac": ("SB3", "SBX"),
    "ppo": ("SB3", "SBX", "plain layers"),
}
WORK = TRAINING | dict.fromkeys(("dt_action", "transitions", "windows"), ("d3rlpy",))


def confine(threads: int) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # JAX has no other limit on its threads.
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    os.environ["HF_HUB_OFFLINE"] = "1"


@functools.cache
def timer(work: str, module: str, *arguments: Any) -> Timer:
    return getattr(importlib.import_module(f"contenders.{module}"), work)(*arguments)


def one_round(work: str, module: str, *arguments: Any) -> float:
    return timer(work, module, *arguments)()


def precisions() -> dict[str, str]:
    """Each kernel to time, with the precision that chooses it. Without bf16, the default is fp32."""
    from tiller.nn import choose_kernel

    return {str(choose_kernel(precision)): precision for precision in ("auto", "fp32")}


def compare(work: str, peers: list[str], processes: Mapping[str, Executor], rounds: int) -> None:
    kernels = processes["with_tiller"].submit(precisions).result()
    own = {f"Tiller {kernel}": ("with_tiller", precision) for kernel, precision in kernels.items()}
    own = own if work in TRAINING else {"Tiller": ("with_tiller",)}
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, (module, *arguments) in (own | {peer: PEERS[peer] for peer in peers}).items():
            seconds[name].append(processes[module].submit(one_round, work, module, *arguments).result())
    for name in own:
        print(f"{work:12}{name:24}{1000 * statistics.median(seconds[name]):9.3f} ms")
        for peer in peers:
            ratios = [theirs / ours for theirs, ours in zip(seconds[peer], seconds[name], strict=True)]
            ratio = f"{statistics.median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"{'':14}{peer:22}{1000 * statistics.median(seconds[peer]):9.3f} ms  {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    packages = ("torch", "d3rlpy", "torchrl", "stable-baselines3", "sbx-rl", "jax")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    for threads in options.threads:
        print(f"\nThreads: {threads}")
        start = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"), confine, (threads,))
        with contextlib.ExitStack() as stack:
            modules = {module for module, *_ in PEERS.values()}
            processes = {module: stack.enter_context(start()) for module in modules}
            for work in options.work:
                compare(work, [peer for peer in WORK[work] if peer in options.peers], processes, options.rounds)


if __name__ == "__main__":
    main()
