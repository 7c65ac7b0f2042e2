"""Small environments for the benchmarks: one seen only as pixels, one that needs memory, and a slow one."""

import time
from typing import Any

import gymnasium as gym
import numpy as np


class Catch(gym.Env[np.ndarray, int]):
    """A ball falls down an 8x8 grid, drawn at 16x16. Catching it pays 1 and missing costs 1.

    The paddle can always get there, so the optimum is 1. Random play catches one ball in eight, for -0.75.
    """

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(8)), 3
        return self._frame(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.row, self.paddle = self.row + 1, min(max(self.paddle + int(action), 0), 7)
        landed = self.row == 7
        return self._frame(), landed * (1.0 if self.paddle == self.column else -1.0), landed, False, {}

    def _frame(self) -> np.ndarray:
        grid = np.zeros((8, 8, 3), np.uint8)
        grid[self.row, self.column, :2] = grid[7, self.paddle, 1:] = 255
        return grid.repeat(2, 0).repeat(2, 1)


class Cue(gym.Env[np.ndarray, int]):
    """A cue of -1 or 1 is shown once, and asked for ten steps later. The optimum is 1, and chance is 0.5."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.time, self.cue = 0, int(self.np_random.integers(2))
        return np.array([2 * self.cue - 1, 0], np.float32), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.time += 1
        answered = self.time == 11
        return np.array([0, self.time == 10], np.float32), float(answered and action == self.cue), answered, False, {}


class Slow(gym.Wrapper[Any, Any, Any, Any]):
    """Pendulum, as a simulator that waits 20 ms a step."""

    def __init__(self) -> None:
        super().__init__(gym.make("Pendulum-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.02)
        return super().step(action)


gym.register("Slow-v0", lambda: Slow())
gym.register("Catch-v0", Catch)
gym.register("Cue-v0", Cue)
