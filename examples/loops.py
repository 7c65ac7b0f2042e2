"""Two single loops that are awkward for a PI controller, and the exports that their historians give.

The level of a surge tank integrates: it never settles unless the pump matches the inflow. A reactor's yield first falls
when its heating rises, and an analyser reports it a quarter of an hour late.

    python examples/loops.py tank historian.csv [SEED]     Writes logs for examples/tank.toml
    python examples/loops.py reactor historian.csv [SEED]  Writes logs for examples/reactor.toml
    tiller eval RUN --env examples.loops:Tank-v0           Scores a run on the true plant. The other is Reactor-v0
"""

import abc
import csv
import sys
from collections import deque
from collections.abc import Mapping
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import numpy.typing as npt

Array = npt.NDArray[np.float64]
SHIFT = 600


class Loop(gym.Env[dict[str, Array], Array], abc.ABC):
    """Observations are the readings and the position in force, under the names of the plant's task file."""

    names: tuple[str, str, str, str]
    """Of the measurement, its setpoint, the measured disturbance and the action."""
    seconds: int
    max_move: float
    move_cost: float
    targets: tuple[float, float]
    loads: tuple[float, float]
    logged_tuning: tuple[float, float]
    """The gain and the integral time, in steps, of the PI loop that wrote the logs."""

    def __init__(self) -> None:
        readings: Any = gym.spaces.Dict({name: gym.spaces.Box(-1e4, 1e4, (), np.float64) for name in self.names})
        self.observation_space = readings
        self.action_space = gym.spaces.Box(0.0, 100.0, (1,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Array], dict[str, Any]]:
        super().reset(seed=seed)
        self.position, self.load, self.drift = 50.0, float(np.mean(self.loads)), 0.0
        self.target = round(measured := self.begin(), 1)
        return self._read(measured), {}

    def step(self, action: Array) -> tuple[dict[str, Array], float, bool, bool, dict[str, Any]]:
        random, before, target = self.np_random, self.position, self.target
        self.position = float(np.clip(np.ravel(action)[0], 0, 100))
        measured = self.advance()
        self.drift += -self.drift / 300 + random.normal(0, 0.08)  # Nobody measures it. Its deviation is about 1.
        if random.random() < 1 / 150:
            self.load = random.uniform(*self.loads)
        if random.random() < 1 / 300:
            self.target = round(random.uniform(*self.targets), 1)
        reward = -abs(target - measured) - self.move_cost * abs(self.position - before)
        return self._read(measured), reward, False, False, {}

    @abc.abstractmethod
    def begin(self) -> float:
        """Come to rest, and give the measurement."""

    @abc.abstractmethod
    def advance(self) -> float:
        """Go on by one step, and give the measurement."""

    def _read(self, measured: float) -> dict[str, Array]:
        values = (round(measured, 2), self.target, round(self.np_random.normal(self.load, 0.1), 2), self.position)
        return {name: np.array(value) for name, value in zip(self.names, values, strict=True)}


class Tank(Loop):
    """A pump empties it, after 30 s of dead time and a lag. The inflow is measured, and a leak is not."""

    names = ("level", "target", "inflow", "pump")
    seconds, max_move, move_cost, targets, loads, logged_tuning = 10, 4.0, 0.1, (40, 60), (32, 48), (-0.8, 200)

    def begin(self) -> float:
        self.level, self.outflow, self.line = 50.0, self.load, deque([self.position] * 3, 3)
        return self.level

    def advance(self) -> float:
        self.outflow += (40 * (self.line[0] / 50) ** 1.2 - self.outflow) / 4
        self.line.append(self.position)
        self.level = float(np.clip(self.level + 0.03 * (self.load + self.drift - self.outflow), 0, 100))
        return self.np_random.normal(self.level, 0.15)


class Reactor(Loop):
    """Heat speeds a side reaction at once, and the main one later. The catalyst's activity is not measured."""

    names = ("product", "target", "feed", "heat")
    seconds, max_move, move_cost, targets, loads, logged_tuning = 60, 3.0, 0.05, (54, 66), (18, 22), (0.15, 20)

    def begin(self) -> float:
        self.main, self.side, self.line = 0.0, 0.0, deque([60.0] * 15, 15)
        return 60.0

    def advance(self) -> float:
        self.main += (60 * np.tanh((self.position - 50) / 50) - 1.2 * (self.load - 20) + self.drift - self.main) / 12
        self.side += (0.55 * (self.position - 50) - self.side) / 2.5
        measured = self.line[0]
        self.line.append(60 + self.main - self.side)
        return self.np_random.normal(measured, 0.1)


PLANTS: dict[str, type[Loop]] = {"tank": Tank, "reactor": Reactor}
for plant in PLANTS.values():
    gym.register(f"{plant.__name__}-v0", f"{__name__}:{plant.__name__}", max_episode_steps=SHIFT)


class PI:
    """In velocity form, within the plant's move limit."""

    def __init__(self, plant: type[Loop], gain: float, integral_steps: float) -> None:
        self.plant, self.gain, self.integral_steps = plant, gain, integral_steps
        self.error: float | None = None

    def reset(self) -> None:
        self.error = None

    def __call__(self, now: Mapping[str, Array]) -> Array:
        measured, target, _, position = (float(now[name]) for name in self.plant.names)
        error, limit = target - measured, self.plant.max_move
        move = self.gain * (error - (error if self.error is None else self.error) + error / self.integral_steps)
        self.error = error
        return np.array([min(max(position + min(max(move, -limit), limit), 0), 100)])


def write_export(name: str, path: str | Path, seed: int = 0, steps: int = 20_000) -> None:
    """A detuned PI loop runs the plant. Now and then an operator takes over, and nudges it by hand."""
    kind, random = PLANTS[name], np.random.default_rng(seed)
    plant, loop, manual = kind(), PI(kind, *kind.logged_tuning), 0
    now = plant.reset(seed=10_000 + seed)[0]
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        log = csv.writer(file)
        log.writerow(["Time", "PV", "SP", "LOAD", "OP", "MODE"])
        for step in range(steps):
            position = loop(now)
            measured, target, load, before = (float(now[each]) for each in kind.names)
            manual = max(manual - 1, 0) or (int(random.integers(60, 200)) if random.random() < 1 / 1000 else 0)
            if manual:
                nudge = np.clip(2 * loop.gain * (target - measured), -8, 8) + random.normal(0, 3)
                position = np.clip(np.array([before + nudge * (random.random() < 1 / 20)]), 0, 100)
            position, moment = position.round(2), datetime(2026, 1, 5) + timedelta(seconds=kind.seconds * step)
            log.writerow([moment, measured, target, load, position[0], "MAN" if manual else "AUTO"])
            now = plant.step(position)[0]


if __name__ == "__main__":
    write_export(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))
