"""Trains offline agents on a plant's own export, and scores them on the true plant, for docs/benchmarks.md.

    plants.py dryer td3bc bc --seeds 0 1 2
    plants.py exchanger two-masses td3bc --shared FOLDER     The folder that holds plants/ and data/

`--log` picks another log of the same plant, and `--scenarios` other scenarios, so that tuning need not see the ones
that are reported. Each run takes one thread.
"""

import argparse
import ast
import importlib
import logging
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import tiller

ROOT = Path(__file__).resolve().parents[1]


class Plant(NamedTuple):
    data: tiller.Dataset
    score: Callable[[Any], dict[str, float]]
    logged: Any = None
    """The controller that wrote the log, where it is known."""
    controller: Callable[[Any], Any] = tiller.Actor
    """Makes what `score` takes from a policy."""


def module_at(folder: Path, name: str) -> Any:
    sys.path.insert(0, str(folder))
    return importlib.import_module(name)


def dryer(options: argparse.Namespace, scratch: Path) -> Plant:
    plant = module_at(ROOT / "examples", "dryer")
    plant.write_export(scratch / "dryer.csv", options.log)

    class Loops(plant.TwoLoops):
        def reset(self) -> None:
            self.error = None

    def score(controller: Any) -> dict[str, float]:
        env, rewards, moves = gym.make("Dryer-v0", disable_env_checker=True), [], []
        for seed in range(options.scenarios, options.scenarios + 20):
            now = env.reset(seed=seed)[0]
            controller.reset()
            for _ in range(plant.SHIFT):
                action = controller(now)
                moves.append(np.abs(action - [now["gas"], now["fan"]]) / plant.MAX_MOVE)
                now, reward, *_ = env.step(action)
                rewards.append(reward)
        return {"reward": float(np.mean(rewards)), "largest share of max_move": float(np.max(moves))}

    return Plant(tiller.load_dataset(scratch / "dryer.csv", task=ROOT / "examples/dryer.toml"), score, Loops())


def exchanger(options: argparse.Namespace, scratch: Path) -> Plant:
    plant = module_at(options.shared / "plants", "exchanger")
    plant.write_log(scratch / "exchanger.csv", "rich", options.log)
    data = tiller.load_dataset(scratch / "exchanger.csv", task=options.shared / "plants/exchanger.toml")
    scenarios = range(options.scenarios, options.scenarios + 40)
    return Plant(data, lambda controller: plant.score(controller, scenarios), plant.PI(0.5, 22))


def two_masses(options: argparse.Namespace, scratch: Path) -> Plant:
    module_at(options.shared / "plants", "two_masses")
    task = options.shared / "plants/two_masses.toml"

    def score(policy: Any) -> dict[str, float]:
        found = tiller.eval(policy, env="TwoMasses-v0", episodes=100, seed=options.scenarios)
        return {"return": found.mean_return}

    data = tiller.load_dataset(options.shared / "data/neorl2-dmsd/dmsd.npz", task=task)
    return Plant(data, score, controller=lambda policy: policy)


PLANTS = {"dryer": dryer, "exchanger": exchanger, "two-masses": two_masses}


def show(label: str, scores: dict[str, float]) -> None:
    print(f"{label}: " + ", ".join(f"{name} {value:.4g}" for name, value in scores.items()), flush=True)


def measure(name: str, agents: list[str], options: argparse.Namespace, scratch: Path) -> None:
    plant = PLANTS[name](options, scratch)
    if plant.logged:
        show(f"{name}, the logged controller", plant.score(plant.logged))
    settings = {key: ast.literal_eval(value) for key, value in (each.split("=") for each in options.set)}
    for agent in agents:
        for seed in options.seeds:
            config, started = tiller.agents.CONFIGS[agent](**settings), time.process_time()
            quiet = {"out": scratch / f"{name}-{agent}-{seed}", "threads": 1, "progress": False}
            run = tiller.train(config, data=plant.data, updates=options.updates, seed=seed, **quiet)
            cost = {"seconds": time.process_time() - started}
            show(f"{name}, {agent}, seed {seed}", plant.score(plant.controller(tiller.load_policy(run))) | cost)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*PLANTS, *tiller.agents.CONFIGS], metavar="PLANT or AGENT")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for training")
    parser.add_argument("--log", type=int, default=0, help="the seed of the log")
    parser.add_argument("--scenarios", type=int, default=0, help="the first seed of the scenarios that are scored")
    parser.add_argument("--updates", type=int, help="by default the agent's own budget")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="settings of the agents")
    options = parser.parse_args()
    logging.getLogger("tiller").setLevel(logging.ERROR)
    for name in (name for name in options.names if name in PLANTS):
        if name != "dryer" and not options.shared.is_dir():
            print(f"Skipping {name}, since {options.shared} does not exist.")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, [each for each in options.names if each not in PLANTS], options, Path(scratch))


if __name__ == "__main__":
    main()
