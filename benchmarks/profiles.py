"""Where the time of each workload goes on one thread, and how near its updates come to their matmul floor.

The floor is an update's multiplications, at the rate that the same kernel reaches on 256-cubed products.
"""

import collections
import functools
import signal
import time
import timeit
import traceback
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from contenders import with_tiller
from torch.utils.flop_counter import FlopCounterMode

from tiller import agents, engine, nn
from tiller.nn.layers.kernels import Kernel

WORK = {name: getattr(with_tiller, name) for name in ("iql", "td3bc", "cql", "dt", "sac", "ppo")} | {
    "dreamer": functools.partial(with_tiller.training, agents.DreamerConfig(), env="CartPole-v1", env_steps=1200),
    "maddpg": functools.partial(
        with_tiller.training, agents.MADDPGConfig(), env="mpe2.simple_spread_v4", env_steps=10_016
    ),
}
STAGES = {  # A moment belongs to the first of these whose functions include one that is running.
    "environment": {"_take", "_begin"},
    "acting": {"_collect"},
    "sampling": {"Offline.advance", "OffPolicy.advance", "OnPolicy.advance"},
    "products": {"matmul", "_fused"},
    "optimiser": {"adamw_", "_follow", "joint_norm", "scale_"},
    "rest of backward": {"backward"},
    "rest of update": {"timed_update"},
    "logging": {"run_phases"},
}
_PAUSE = 0.0005


def with_updates_wrapped(wrap: Callable[[Callable[[Any], Any], Any], Any], run: Callable[[], object]) -> None:
    with mock.patch.object(engine, "make_update", lambda agent, *_, **__: functools.partial(wrap, agent.update)):
        run()


def stage_shares(run: Callable[[], object]) -> dict[str, float]:
    """By sampling the stack, from the first update on."""
    spent: collections.Counter[str] = collections.Counter()
    since = [0.0]

    def note(number: int, frame: Any) -> None:
        now, stack = time.perf_counter(), [each.f_code for each, _ in traceback.walk_stack(frame)]
        running = {name for code in stack for name in (code.co_name, code.co_qualname)}
        if stage := next((stage for stage, functions in STAGES.items() if running & functions), None):
            spent[stage] += now - since[0]
        since[0] = time.perf_counter()
        signal.setitimer(signal.ITIMER_REAL, _PAUSE)

    def timed_update(update: Callable[[Any], Any], batch: Any) -> Any:
        if not since[0]:
            since[0] = time.perf_counter()
            signal.setitimer(signal.ITIMER_REAL, _PAUSE)
        return update(batch)

    signal.signal(signal.SIGALRM, note)
    with_updates_wrapped(timed_update, run)
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    return {stage: spent[stage] / spent.total() for stage in STAGES}


def update_cost(run: Callable[[], object]) -> tuple[float, float]:
    """The seconds and the floating-point operations of an update. The first two are counted, and the rest timed."""
    operations, seconds = list[int](), list[float]()

    def measure(update: Callable[[Any], Any], batch: Any) -> Any:
        if len(operations) < 2:
            # The counter does not know oneDNN's operator.
            with (
                mock.patch("tiller.nn.layers.kernels._is_wide", return_value=False),
                FlopCounterMode(display=False) as counter,
            ):
                result = update(batch)
            operations.append(counter.get_total_flops())
            return result
        started, result = time.perf_counter(), update(batch)
        seconds.append(time.perf_counter() - started)
        return result

    with_updates_wrapped(measure, run)
    return sum(seconds) / len(seconds), sum(operations) / len(operations)


def peak_rate(kernel: Kernel) -> float:
    square = torch.randn(256, 256).to(kernel.dtype)
    return 2 * 256**3 * 100 / min(timeit.repeat(lambda: kernel.matmul(square, square.mT), number=100, repeat=9))


def main() -> None:
    torch.set_num_threads(1)
    rate = peak_rate(kernel := nn.choose_kernel())
    print(f"{kernel} multiplies at {rate / 1e9:.0f} GFLOP/s.")
    print(" | ".join(["work", "update ms", "floor ms", "floor's share", *STAGES]))
    for name, build in WORK.items():
        seconds, operations = update_cost(build("auto"))
        shares = [operations / rate / seconds, *stage_shares(build("auto")).values()]
        cells = [name, f"{1000 * seconds:.1f}", f"{1000 * operations / rate:.1f}", *(f"{each:.0%}" for each in shares)]
        print(" | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
