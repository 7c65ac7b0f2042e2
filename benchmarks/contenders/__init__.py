"""One module for each library that `speed.py` times. Each function builds a workload and gives its `Timer`.

IQL, TD3+BC and CQL: 1M transitions of 17 observations and 6 actions, two hidden layers of 256, batch 256.
DT: the same log; width 128, 3 layers, 1 head, context 20, batch 64, dropout 0.1, clipped gradients.
SAC: Hopper-v5, two hidden layers of 256, batch 256, every network updated once a step.
PPO: 8 CartPole-v1, 256 steps each, 10 epochs of batch 256, two hidden layers of 64.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

STEPS, OBSERVATIONS, ACTIONS, EPISODE = 1_000_000, 17, 6, 1000
WARM_UP, ROLLOUT = 256, 8 * 256
Timer = Callable[[], float]
"""Runs one round, and gives the seconds for each update, action or environment step."""


@functools.cache
def logged() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        "observations": random.standard_normal((STEPS, OBSERVATIONS), dtype=np.float32),
        "actions": random.uniform(-1, 1, (STEPS, ACTIONS)).astype(np.float32),
        "rewards": random.standard_normal(STEPS, dtype=np.float32),
        "terminals": np.arange(STEPS) % EPISODE == EPISODE - 1,
        "timeouts": np.zeros(STEPS, dtype=bool),
    }


def calls(function: Callable[[], Any], count: int, each: int = 1) -> Timer:
    """Times `count` calls, of `each` units of work. Two calls first take care of any compiling."""

    def seconds() -> float:
        started = time.perf_counter()
        for _ in range(count):
            function()
        return (time.perf_counter() - started) / count / each

    function()
    function()
    return seconds


def acting(act: Callable[[np.ndarray, float], Any]) -> Timer:
    return calls(functools.partial(act, np.zeros(OBSERVATIONS, dtype=np.float32), 0.0), 500)
