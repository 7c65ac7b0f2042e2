"""Write the log that `tiller demo` trains on: a swing-up controller on Pendulum-v1, at mixed levels of noise."""

import argparse
import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np
import numpy.typing as npt

from tiller.demonstration.pendulum import ENV, LOG

EPISODES = 100
NOISE_LEVELS = (0.0, 0.3, 0.6, 0.8, 1.0)
"""The share of an episode's actions that are uniformly random. Episodes take the levels in turn."""
MAX_TORQUE = 2.0


def swing_up(observation: npt.NDArray[Any]) -> float:
    """Pump energy until the pendulum can just reach the top, then balance it there with PD control."""
    cos, sin, speed = map(float, observation)
    if cos > 0.85:
        torque = -10 * math.atan2(sin, cos) - 2 * speed
    else:
        energy = speed**2 / 2 + 15 * (cos - 1)  # Zero at rest on top; 15 is 3g / 2l.
        torque = -energy * math.copysign(1, speed)
    return max(-MAX_TORQUE, min(MAX_TORQUE, torque))


def play() -> dict[str, npt.NDArray[Any]]:
    """The episodes as D4RL's columns. Half precision keeps the package small."""
    rng, rows = np.random.default_rng(0), []
    with gym.make(ENV) as env:
        for episode in range(EPISODES):
            noise = NOISE_LEVELS[episode % len(NOISE_LEVELS)]
            (observation, _), ended = env.reset(seed=episode), False
            while not ended:
                torque = rng.uniform(-MAX_TORQUE, MAX_TORQUE) if rng.random() < noise else swing_up(observation)
                action = np.array([torque], np.float16)
                following, reward, terminated, truncated, _ = env.step(action.astype(np.float32))
                rows.append((observation, action, reward, terminated, truncated, following))
                observation, ended = following, terminated or truncated
    dtypes = {
        "observations": np.float16,
        "actions": np.float16,
        "rewards": np.float32,
        "terminals": np.bool_,
        "timeouts": np.bool_,
        "next_observations": np.float16,
    }
    columns = zip(*rows, strict=True)
    return {name: np.array(column, dtype) for (name, dtype), column in zip(dtypes.items(), columns, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=LOG)
    path = parser.parse_args().to
    with h5py.File(path, "w") as file:
        for name, column in play().items():
            file.create_dataset(name, data=column, compression="gzip", shuffle=True)
    print(f"Wrote {path.stat().st_size:,} bytes to {path}.")


if __name__ == "__main__":
    main()
