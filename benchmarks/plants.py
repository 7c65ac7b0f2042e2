"""Trains offline agents on a plant's own export, and scores them on the true plant, for docs/benchmarks.md.

    plants.py dryer tank reactor pathwise pid --best-pi
    plants.py exchanger two-masses td3bc --shared FOLDER     The folder that holds plants/ and data/
    plants.py tclab quiet long wide sb3                      Checks of the model itself, which need no agent

`--log` picks another log of the same plant, and `--scenarios` other scenarios, so that tuning need not see the ones
that are reported. Each run takes one thread, and its seconds are those of the processor, with the compiler's.
"""

import argparse
import ast
import functools
import importlib
import itertools
import logging
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import tiller

ROOT = Path(__file__).resolve().parents[1]


class Plant(NamedTuple):
    data: tiller.Dataset
    score: Callable[[Any], dict[str, float]]
    """Its first figure is the one to raise."""
    pi: Callable[..., Any] | None = None
    """Makes PI loops from each loop's gain and integral time."""
    logged: Sequence[float] = ()
    """Those of the loops that wrote the log."""
    controller: Callable[[Any], Any] = tiller.Actor
    """Makes what `score` takes from a policy."""
    truth: str = ""


def module_at(folder: Path, name: str) -> Any:
    sys.path.insert(0, str(folder))
    return importlib.import_module(name)


def seconds() -> float:
    return sum(os.times()[:4])


def play(name: str, max_moves: dict[str, float], first_seed: int, controller: Any) -> dict[str, float]:
    env, rewards, moves = gym.make(name, disable_env_checker=True), [], []
    for seed in range(first_seed, first_seed + 20):
        now, over = env.reset(seed=seed)[0], False
        controller.reset()
        while not over:
            action = controller(now)
            moves += [abs(new - now[key]) / limit for new, (key, limit) in zip(action, max_moves.items(), strict=True)]
            now, reward, _, over, _ = env.step(action)
            rewards.append(reward)
    return {"reward": float(np.mean(rewards)), "largest share of max_move": float(np.max(moves))}


def dryer(options: argparse.Namespace, scratch: Path) -> Plant:
    plant = module_at(ROOT / "examples", "dryer")
    plant.write_export(scratch / "dryer.csv", options.log)

    class Loops(plant.TwoLoops):
        def reset(self) -> None:
            self.error = None

    return Plant(
        tiller.load_dataset(scratch / "dryer.csv", task=ROOT / "examples/dryer.toml"),
        functools.partial(play, "Dryer-v0", dict(zip(("gas", "fan"), plant.MAX_MOVE, strict=True)), options.scenarios),
        lambda *tuning: Loops(tuning[::2], tuning[1::2]),
        (0.25, 20, -15, 25),
    )


def single_loop(name: str, options: argparse.Namespace, scratch: Path) -> Plant:
    loops = module_at(ROOT / "examples", "loops")
    loops.write_export(name, scratch / "loop.csv", options.log)
    kind = loops.PLANTS[name]
    return Plant(
        tiller.load_dataset(scratch / "loop.csv", task=ROOT / f"examples/{name}.toml"),
        functools.partial(play, f"{kind.__name__}-v0", {kind.names[-1]: kind.max_move}, options.scenarios),
        functools.partial(loops.PI, kind),
        kind.logged_tuning,
    )


def exchanger(options: argparse.Namespace, scratch: Path, kind: str = "rich", weeks: int = 3) -> Plant:
    plant = module_at(options.shared / "plants", "exchanger")
    plant.write_log(scratch / "exchanger.csv", kind, options.log, weeks * 7 * 1440)
    data = tiller.load_dataset(scratch / "exchanger.csv", task=options.shared / "plants/exchanger.toml")
    scenarios, valve, flow = (
        range(options.scenarios, options.scenarios + 40),
        data.actions[:, 0],
        np.delete(data.observations[:, 3], data.observation_starts + data.lengths),
    )
    gain = np.mean(plant.GAIN * plant.CURVE * (valve / 100) ** (plant.CURVE - 1) / 100 * 50 / flow)
    over = (data.limit_excess > 0).mean()
    truth = f"gain {gain:.3g}, dead time {60 * plant.DEAD} s; the log is over its limit in {over:.4f} of its steps"
    return Plant(data, lambda controller: plant.score(controller, scenarios), plant.PI, (0.5, 22), truth=truth)


def two_masses(options: argparse.Namespace, scratch: Path, *, with_task: bool = True) -> Plant:
    plant = module_at(options.shared / "plants", "two_masses")
    task = options.shared / "plants/two_masses.toml" if with_task else None

    def score(policy: Any) -> dict[str, float]:
        found = tiller.eval(policy, env="TwoMasses-v0", episodes=500, seed=options.scenarios).mean_return
        return {"return": found, "on the benchmark's scale": plant.normalised(found)}

    data = tiller.load_dataset(options.shared / "data/neorl2-dmsd/dmsd.npz", task=task)
    return Plant(data, score, controller=lambda policy: policy)


PLANTS: dict[str, Callable[[argparse.Namespace, Path], Plant]] = {
    "dryer": dryer,
    "tank": functools.partial(single_loop, "tank"),
    "reactor": functools.partial(single_loop, "reactor"),
    "exchanger": exchanger,
    "two-masses": two_masses,
    "two-masses-no-task": functools.partial(two_masses, with_task=False),
}


def show(label: str, scores: dict[str, float]) -> None:
    print(f"{label}: " + ", ".join(f"{name} {value:.4g}" for name, value in scores.items()), flush=True)


def best_pi(plant: Plant) -> tuple[list[float], dict[str, float]]:
    """The best on the very scenarios that are scored, in a grid of gains and integral times a quarter octave apart.

    Each loop in turn moves to the best of its eight neighbours, at a distance of two octaves and then of ever less.
    """

    def tuning(point: tuple[int, ...]) -> list[float]:
        return [start * 2 ** (steps / 4) for start, steps in zip(plant.logged, point, strict=True)]

    @functools.cache
    def score(point: tuple[int, ...]) -> dict[str, float]:
        return plant.score(plant.pi(*tuning(point)))  # type: ignore[misc]

    best = (0,) * len(plant.logged)
    for reach in (8, 4, 2, 1):
        before = None
        while before != (before := best):
            for at in range(0, len(best), 2):
                around = itertools.product(*([each, each - reach, each + reach] for each in best[at : at + 2]))
                best = max(
                    ((*best[:at], *pair, *best[at + 2 :]) for pair in around), key=lambda each: score(each)["reward"]
                )
    return tuning(best), score(best)


def train(
    agent: str, data: tiller.Dataset, seed: int, options: argparse.Namespace, scratch: Path
) -> tuple[tiller.Run, float]:
    settings = {key: ast.literal_eval(value) for key, value in (each.split("=") for each in options.set)}
    quiet = {"out": tempfile.mkdtemp(dir=scratch), "threads": 1, "progress": False}
    config, started = tiller.agents.CONFIGS[agent](**settings), seconds()
    return tiller.train(config, data=data, updates=options.updates, seed=seed, **quiet), seconds() - started


def measure(name: str, agents: list[str], options: argparse.Namespace, scratch: Path) -> None:
    plant = PLANTS[name](options, scratch)
    if plant.truth:
        print(f"{name}: {plant.truth}")
    if plant.pi:
        show(f"{name}, the logged controller", plant.score(plant.pi(*plant.logged)))
    if plant.pi and options.best_pi:
        tuning, scores = best_pi(plant)
        show(f"{name}, the best PI ({', '.join(f'{each:.3g}' for each in tuning)})", scores)
    for agent, seed in itertools.product(agents, options.seeds):
        run, cost = train(agent, plant.data, seed, options, scratch)
        show(
            f"{name}, {agent}, seed {seed}", plant.score(plant.controller(tiller.load_policy(run))) | {"seconds": cost}
        )
        if agent == "pid":
            print(f"    {tiller.pid_gains(run)}")
        if agent == "pathwise" and len(plant.data.specs.action.names) == 1:
            report = tiller.load_model(run).report
            print(f"    its model, {'' if report.trusted else 'not '}trusted: {report.responses}")


def arx_forecasts(fitted: tiller.Dataset, tested: tiller.Dataset, starts: Any, order: int, horizon: int) -> Any:
    """By plain least squares, from the last `order` measurements and actions, for logs of one episode a file."""
    count = len(fitted.task.measurements)

    def histories(data: tiller.Dataset) -> tuple[Any, Any, Any]:
        episode = np.repeat(np.arange(data.episodes), data.lengths)
        ages, seen = np.arange(data.steps) - data.starts[episode], np.arange(data.steps) + episode
        rows = np.column_stack([data.observations[seen, :count], data.actions])
        past = rows[np.arange(data.steps)[:, None] - np.minimum(np.arange(order), ages[:, None])]
        return past, data.observations[seen + 1, :count], ages >= order - 1

    def inputs(past: Any) -> Any:
        return np.column_stack([past.reshape(len(past), -1), np.ones(len(past))])

    past, following, whole = histories(fitted)
    weights, past, forecasts = (
        np.linalg.lstsq(inputs(past[whole]), following[whole])[0],
        histories(tested)[0][starts],
        [],
    )
    for ahead in range(1, horizon + 1):
        forecasts.append(inputs(past) @ weights)
        row = np.column_stack([forecasts[-1], tested.actions[np.minimum(starts + ahead, tested.steps - 1)]])
        past = np.concatenate([row[:, None], past[:, :-1]], 1)
    return np.stack(forecasts, 1)


def tclab(options: argparse.Namespace, scratch: Path) -> None:
    """Real logs: fitted on the first two runs of each test, and measured on the third, two minutes ahead."""
    folder, task = options.shared / "data/tclab", options.shared / "plants/tclab.toml"
    fitted = tiller.load_dataset(sorted(folder.glob("*run_[12].csv")), task=task)
    tested = tiller.load_dataset(sorted(folder.glob("*run_3.csv")), task=fitted.task)
    assert (fitted.episodes, tested.episodes) == (8, 4)
    for seed in options.seeds:
        found = tiller.fit_model(fitted, seed=seed).predict(tested, 24)
        forecasts = {"the model": found.predicted.mean(0), "no change": found.start[:, None]}
        forecasts |= {
            f"ARX({order})": arx_forecasts(fitted, tested, found.steps, order, 24) for order in (2, 4, 8, 16, 32)
        }
        for label, forecast in forecasts.items():
            squares = np.square(forecast - found.logged)
            errors = {"throughout": np.sqrt(squares.mean((0, 1))), "at the end": np.sqrt(squares[:, -1].mean(0))}
            figures = {
                f"{name} {when}": each[at] for when, each in errors.items() for at, name in enumerate(found.names)
            }
            show(f"tclab, seed {seed}, {label}", figures)


def quiet(options: argparse.Namespace, scratch: Path) -> None:
    data = exchanger(options, scratch, "quiet").data
    for seed in options.seeds:
        report = tiller.fit_model(data, seed=seed).report
        print(f"quiet, seed {seed}: trusted {report.trusted}. {' '.join(report.doubts)}")


def long(options: argparse.Namespace, scratch: Path) -> None:
    plant = exchanger(options, scratch, weeks=30)
    run, cost = train("pathwise", plant.data, 0, options, scratch)
    show(f"long, {plant.data.steps:,} steps", plant.score(tiller.Actor(tiller.load_policy(run))) | {"seconds": cost})


def wide(options: argparse.Namespace, scratch: Path) -> None:
    """Three weeks of minutes, from 10 coupled loops with dead times, and 20 more measurements."""
    random = np.random.default_rng(options.log)
    gains = np.eye(30, 10) + random.normal(0, 0.4, (30, 10)) * (random.random((30, 10)) < 0.2) * (1 - np.eye(30, 10))
    lags, delays = random.uniform(4, 15, 30), random.integers(1, 6, 10)
    names = [[f"{letter}{at}" for at in range(count)] for letter, count in (("y", 30), ("r", 10), ("u", 10))]

    def run(controller: Any, steps: int, seed: int) -> Any:
        draws, rows, error = np.random.default_rng(seed), [], np.zeros(10)
        state, drift, targets, line = np.zeros(30), np.zeros(30), np.zeros(10), np.zeros((6, 10))
        for _ in range(steps):
            seen = state + draws.normal(0, 0.05, 30)
            targets = np.where(draws.random(10) < 1 / 200, draws.uniform(-5, 5, 10), targets)
            before, error = error, targets - seen[:10]
            position = line[0] + (0.3 * (error - before) + 0.02 * error).clip(-2, 2)
            position = position if controller is None else controller(np.concatenate([seen, targets, line[0]]))
            rows.append([*seen, *targets, *position])
            line, drift = np.vstack([position, line[:-1]]), 0.995 * drift + draws.normal(0, 0.05, 30)
            state += (gains @ (20 * np.tanh(line[delays, np.arange(10)] / 20)) + drift - state) / lags
        return np.array(rows)

    def reward(rows: Any) -> float:
        return -float(
            np.abs(rows[:-1, 30:40] - rows[1:, :10]).sum(1).mean()
            + 0.05 * np.abs(np.diff(rows[:, 40:], axis=0)).sum(1).mean()
        )

    np.savetxt(
        scratch / "wide.csv", run(None, 30_240, 1), "%.3f", ",", header=",".join(itertools.chain(*names)), comments=""
    )
    task = tiller.Task(
        period=60,
        reward=" ".join(f"- abs(r{at} - next(y{at})) - 0.05 * abs(u{at} - prev(u{at}))" for at in range(10)),
        measurements={name: name for name in names[0]},
        setpoints={f"r{at}": {"column": f"r{at}", "of": f"y{at}"} for at in range(10)},
        actions={name: {"column": name, "low": -30, "high": 30, "max_move": 2} for name in names[2]},
    )
    data = tiller.load_dataset(scratch / "wide.csv", task=task)
    show("wide, the logged controller", {"reward": reward(run(None, 5000, 2))})
    for agent in [each for each in options.names if each in tiller.agents.CONFIGS] or ["pathwise", "pid"]:
        trained, cost = train(agent, data, 0, options, scratch)
        show(
            f"wide, {agent}",
            {"reward": reward(run(tiller.Actor(tiller.load_policy(trained)), 5000, 2)), "seconds": cost},
        )


def sb3(options: argparse.Namespace, scratch: Path) -> None:
    """Needs Stable-Baselines3. Its SAC trains in the dryer's model, and is scored there."""
    from stable_baselines3 import SAC
    from stable_baselines3.common.env_checker import check_env

    env = tiller.fit_model(dryer(options, scratch).data).env()
    check_env(env)
    learner = SAC("MlpPolicy", env, learning_rate=1e-3, gamma=0.95, policy_kwargs={"net_arch": [64, 64]}, seed=0)
    for steps in (0, 15_000):
        learner.learn(steps)
        rewards = []
        for seed in range(10):
            seen, over = env.reset(seed=seed)[0], False
            while not over:
                seen, reward, _, over, _ = env.step(learner.predict(seen, deterministic=True)[0])
                rewards.append(reward)
        show(f"SB3's SAC after {steps:,} steps", {"reward in the model": float(np.mean(rewards))})


CHECKS = {"tclab": tclab, "quiet": quiet, "long": long, "wide": wide, "sb3": sb3}
OWN = ("dryer", "tank", "reactor", "wide", "sb3")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="+", choices=[*PLANTS, *CHECKS, *tiller.agents.CONFIGS], metavar="PLANT, CHECK or AGENT"
    )
    parser.add_argument("--best-pi", action="store_true", help="search for the best PI loops on the true plant")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="for training")
    parser.add_argument("--log", type=int, default=0, help="the seed of the log")
    parser.add_argument("--scenarios", type=int, default=0, help="the first seed of the scenarios that are scored")
    parser.add_argument("--updates", type=int, help="by default the agent's own budget")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="settings of the agents")
    options = parser.parse_args()
    logging.getLogger("tiller").setLevel(logging.ERROR)
    for name in (name for name in options.names if name not in tiller.agents.CONFIGS):
        if name not in OWN and not options.shared.is_dir():
            print(f"Skipping {name}, since {options.shared} does not exist.")
            continue
        with tempfile.TemporaryDirectory() as scratch:
            if name in CHECKS:
                CHECKS[name](options, Path(scratch))
            else:
                measure(name, [each for each in options.names if each in tiller.agents.CONFIGS], options, Path(scratch))


if __name__ == "__main__":
    main()
