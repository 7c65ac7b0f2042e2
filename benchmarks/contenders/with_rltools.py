"""RLtools, through its Python wheel, which compiles C++ for the task and steps the same Gymnasium environment."""

import gymnasium as gym
import rltools

from contenders import WARM_UP, calls


def small_sac(budget: int) -> float:
    def pendulum() -> gym.Env:
        return gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)

    # Its defaults are this workload's sizes.
    module = rltools.SAC(pendulum, enable_evaluation=False, STEP_LIMIT=budget, N_WARMUP_STEPS=WARM_UP)
    return calls(module.State(0).step, budget)
