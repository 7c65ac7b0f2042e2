"""Return against wall time, for Tiller and its peers with equal settings, on one core. Run it in `.venv-bench`.

The clock starts after the imports, and so counts any compiling.
"""

import argparse
import functools
import importlib
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium as gym
import matplotlib.pyplot as plt
from speed import confine

Curve = list[tuple[float, float]]
TASKS = {"ppo": ("CartPole-v1", 100_000, 20), "sac": ("Pendulum-v1", 4000, 3)}  # Steps, and episodes in each mean.
LIBRARIES = {"Tiller": "tiller", "SB3": "stable_baselines3", "SBX": "sbx"}


class Noting(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: str, finished: Curve) -> None:
        super().__init__(gym.wrappers.RecordEpisodeStatistics(gym.make(env)))
        self.finished = finished

    def step(self, action: Any) -> Any:
        *outcome, info = super().step(action)
        if "episode" in info:
            self.finished.append((time.perf_counter(), float(info.pop("episode")["r"])))
        return *outcome, info


def learn(agent: str, library: str, seed: int) -> Curve:
    (env, steps, window), finished = TASKS[agent], Curve()
    make, module = functools.partial(Noting, env, finished), importlib.import_module(library)
    if library == "tiller":
        from contenders.with_tiller import train

        settings = {"replay": module.core.Replay(warmup_steps=100)} if agent == "sac" else {}
        started = time.perf_counter()
        train(module.agents.CONFIGS[agent](**settings), env=make, env_steps=steps, seed=seed)
    else:
        from stable_baselines3.common.env_util import make_vec_env

        settings = {"n_steps": 256, "learning_rate": lambda left: 3e-4 * left} if agent == "ppo" else {}
        started, envs = time.perf_counter(), make_vec_env(make, 8 if agent == "ppo" else 1, seed)
        getattr(module, agent.upper())("MlpPolicy", envs, batch_size=256, seed=seed, **settings).learn(steps)
    returns = [earned for _, earned in finished]
    means = [statistics.mean(returns[max(end - window, 0) : end]) for end in range(1, len(returns) + 1)]
    return [(when - started, mean) for (when, _), mean in zip(finished, means, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--to", type=Path, default=Path("race.png"))
    options = parser.parse_args()
    figure, panels = plt.subplots(1, len(TASKS), figsize=(9, 3.2), layout="constrained")
    for (agent, (env, steps, window)), panel in zip(TASKS.items(), panels, strict=True):
        for name, library in LIBRARIES.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), confine, (1,)) as process:
                curve = process.submit(learn, agent, library, options.seed).result()
            print(f"{agent}, {name}: {curve[-1][1]:,.0f} after {curve[-1][0]:.1f} s", flush=True)
            panel.plot(*zip(*curve, strict=True), label=name)
        panel.set(title=f"{agent}, {steps:,} steps of {env}", xlabel="seconds", ylabel=f"mean of {window} episodes")
    panels[0].legend()
    figure.savefig(options.to, dpi=90)


if __name__ == "__main__":
    main()
