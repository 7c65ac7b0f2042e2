"""One module for each library that `speed.py` times. Each function does a budget of work, and gives its steady pace:
the seconds for each update, action or environment step of the second half.

IQL, TD3+BC and CQL: 1M transitions of 17 observations and 6 actions, two hidden layers of 256, batch 256.
Small IQL: the same, with two hidden layers of 64.
DT: the same log; width 128, 3 layers, 1 head, context 20, batch 64, dropout 0.1, clipped gradients.
SAC: Hopper-v5, two hidden layers of 256, batch 256, every network updated once a step.
Small SAC: the same on Pendulum-v1, with two hidden layers of 64 and batch 100.
PPO: 8 CartPole-v1, 256 steps each, 10 epochs of batch 256, two hidden layers of 64.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

STEPS, OBSERVATIONS, ACTIONS, EPISODE = 1_000_000, 17, 6, 1000
WARM_UP, ROLLOUT = 256, 8 * 256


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


def calls(function: Callable[[], Any], budget: int, each: int = 1) -> float:
    """Spends the budget in calls of `each` units of work."""
    for _ in range(2):
        started = time.perf_counter()
        for _ in range(count := budget // each // 2):
            function()
    return (time.perf_counter() - started) / count / each


def acting(act: Callable[[np.ndarray, float], Any], budget: int) -> float:
    return calls(functools.partial(act, np.zeros(OBSERVATIONS, dtype=np.float32), 0.0), budget)
