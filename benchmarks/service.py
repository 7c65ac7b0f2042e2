"""Measures policies in service, for docs/benchmarks.md: the C in closed loop, on a Cortex-M4, and shadow runs.

    service.py dryer exchanger --shared FOLDER     The folder that holds plants/
    service.py dryer --parts shadow --runs FOLDER  Keeps the logs and runs there, and uses any that it finds

It needs gcc, and for the Cortex-M4 Debian's gcc-arm-none-eabi and libnewlib-arm-none-eabi.
"""

import argparse
import contextlib
import functools
import importlib
import logging
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import tiller

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "tests/helpers"), str(ROOT / "examples")]
controllers = importlib.import_module("controllers")
CORTEX = ["arm-none-eabi-gcc", "-mcpu=cortex-m4", "-mthumb", "-mfloat-abi=hard", "-mfpu=fpv4-sp-d16"]
STEPS, SCENARIOS = 480, 5

TIMED = """
#include <stdio.h>
#include <time.h>
#include "loop_test.c"
int main(void) {
    loop_state state; float actions[LOOP_ACTIONS], total = 0; long step; clock_t start = clock();
    loop_reset(&state);
    for (step = 0; step < 200000; ++step) {
        if (loop_step(&state, readings[step % 8], actions)) return 1;
        total += actions[0];
    }
    printf("%g %g", (double)(clock() - start) / CLOCKS_PER_SEC * 5, (double)total);
    return 0;
}
"""
BARE = """
#include "loop.h"
loop_state state; float readings[LOOP_READINGS], actions[LOOP_ACTIONS];
void start(void) { loop_reset(&state); for (;;) loop_step(&state, readings, actions); }
"""


class Plant(NamedTuple):
    task: Path
    write_log: Callable[[Path, int, int], Any]
    """Given a path, a seed and a number of steps."""
    steps: int
    """Of the log that is trained on. Later logs are a third as long."""
    play: Callable[[Callable[[list[float]], Any], int], None]
    """Runs a controller, which is given the readings in the task's order, through one scenario."""
    unrounded: Callable[[], Any]
    """A context in which the sensors do not round to two decimals."""
    changes: dict[str, Callable[[], Any]]
    """Contexts in which the plant is another."""


def dryer(options: argparse.Namespace) -> Plant:
    plant = importlib.import_module("dryer")
    usual = plant.steady_state

    def play(controller: Any, seed: int) -> None:
        now = (env := plant.Dryer()).reset(seed=seed)[0]
        for _ in range(STEPS):
            now = env.step(controller([float(now[name]) for name in plant.NAMES]))[0]

    def read(env: Any) -> dict[str, Any]:
        exhaust, moisture, feed = env.np_random.normal([env.state[0], env.belt[0], env.feed], [0.15, 0.04, 0.03])
        return dict(zip(plant.NAMES, [exhaust, moisture, *env.targets, feed, *env.position], strict=True))

    def weaker(share: float) -> Any:
        return mock.patch.object(plant, "steady_state", lambda gas, *rest: usual(50 + share * (gas - 50), *rest))

    changes = {"gas acts half as much": lambda: weaker(0.5), "gas acts 0.9 times as much": lambda: weaker(0.9)}
    unrounded = functools.partial(mock.patch.object, plant.Dryer, "_read", read)
    return Plant(ROOT / "examples/dryer.toml", plant.write_export, plant.WEEK, play, unrounded, changes)


def exchanger(options: argparse.Namespace) -> Plant:
    sys.path.insert(0, str(options.shared / "plants"))
    plant = importlib.import_module("exchanger")
    usual = plant.heat

    def play(controller: Any, seed: int) -> None:
        state = plant.settled((world := plant.scenario(seed, STEPS))[0])
        for row in world:
            state = plant.advance(state, float(controller(list(plant.read(state, row).values()))[0]), row)

    def write_log(path: Path, seed: int, steps: int) -> None:
        plant.write_log(path, "rich", seed, steps)

    changes = {
        "gain halved": lambda: mock.patch.object(plant, "GAIN", plant.GAIN / 2),
        "gain halved about its usual position": lambda: mock.patch.object(
            plant, "heat", lambda valve, world: usual(62 + (valve - 62) / 2, world)
        ),
    }
    unrounded = functools.partial(mock.patch.object, plant, "round", lambda value, digits: value, create=True)
    return Plant(options.shared / "plants/exchanger.toml", write_log, 21 * 1440, play, unrounded, changes)


def closed_loop(plant: Plant, run: Path, source: Path) -> Iterator[str]:
    actor = controllers.InActor(run)
    for label, export in (("C", controllers.InC(source)), ("text", controllers.InText(source.with_suffix(".st")))):
        differences, guarded = [], 0

        def both(readings: list[float], export: Any = export, differences: Any = differences) -> Any:
            nonlocal guarded
            (actions, status), (expected, expected_status) = export(readings), actor(readings)
            assert status == expected_status
            differences.append(np.abs(actions - expected).max())
            guarded += status != 0
            return actions

        for seed in range(SCENARIOS if label == "C" else 1):
            export.reset(), actor.reset()
            plant.play(both, seed)
        yield f"{label} within {max(differences):.1e} of Actor in {len(differences)} steps, {guarded} of them guarded"
    for label, sensors in (("unrounded", plant.unrounded), ("rounded", contextlib.nullcontext)):
        with sensors():
            own, expected = (actions_alone(plant, each) for each in (controllers.InC(source), actor))
        yield f"each in a loop of its own, with {label} sensors, within {np.abs(own - expected).max():.1e}"
    yield f"the sanitizers {'pass' if controllers.passes_under_the_sanitizers(source) else 'FAIL'}"


def actions_alone(plant: Plant, controller: Any) -> Any:
    actions = []
    for seed in range(SCENARIOS):
        controller.reset()
        plant.play(lambda readings: actions.append(controller(readings)[0]) or actions[-1], seed)
    return np.array(actions)


def cost(source: Path) -> Iterator[str]:
    def output(*command: Any) -> str:
        return subprocess.run(command, cwd=source.parent, check=True, capture_output=True, text=True).stdout

    source.with_name("timed.c").write_text(TIMED)
    output("gcc", "-std=c99", "-O2", "timed.c", "loop.c", "-lm", "-o", "timed")
    yield f"{min(float(output('./timed').split()[0]) for _ in range(3)):.2g} microseconds a step"
    yield re.search(r"at most ([\d,]+) arithmetic", source.with_suffix(".h").read_text())[1] + " operations"
    if not shutil.which(CORTEX[0]):
        yield f"no {CORTEX[0]}"
        return
    source.with_name("bare.c").write_text(BARE)
    output(*CORTEX, *controllers.STRICT[1:-1], "-Os", "-fstack-usage", "-c", "loop.c", "loop_test.c", "bare.c")
    linking = ["-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections,--entry=start"]
    output(*CORTEX, *linking, "loop.o", "bare.o", "-lm", "-o", "bare.elf")
    text, data, zeroed = map(int, output("arm-none-eabi-size", "bare.elf").splitlines()[1].split()[:3])
    stack = max(int(line.split("\t")[1]) for line in source.with_suffix(".su").read_text().splitlines())
    yield f"Cortex-M4: {text + data:,} bytes of flash, {data + zeroed:,} of RAM and {stack:,} of stack"


def shadows(plant: Plant, runs: dict[str, Path], folder: Path, seeds: list[int]) -> None:
    for label, change in {"unchanged": contextlib.nullcontext, **plant.changes}.items():
        for seed in seeds:
            with change():
                plant.write_log(log := folder / "later.csv", seed, plant.steps // 3)
            for agent, run in runs.items():
                found = tiller.shadow(run, data=log)
                errors = [round(each.found / each.expected, 2) for each in found.plant.errors.values()]
                gains = [
                    round(it.found / it.expected, 2) for each in found.plant.gains.values() for it in each.values()
                ]
                outside = found.guards.outside_logs / found.steps
                details = f"errors {errors}, gains {gains}, outside the logs {outside:.1%}"
                print(f"{folder.name}, {agent}, {label}, log {seed}: {found.plant.verdict} ({details})", flush=True)


def measure(name: str, options: argparse.Namespace, folder: Path) -> None:
    plant, runs = {"dryer": dryer, "exchanger": exchanger}[name](options), {}
    folder.mkdir(parents=True, exist_ok=True)
    plant.write_log(log := folder / "log.csv", 0, plant.steps)
    for agent in options.agents:
        if not (run := folder / agent).exists():
            config = tiller.agents.CONFIGS[agent]()
            tiller.train(config, data=log, task=plant.task, updates=options.updates, seed=0, out=run, progress=False)
        runs[agent] = run
        with tempfile.TemporaryDirectory() as scratch:
            if "code" in options.parts:
                source, *_ = tiller.export(run, Path(scratch, "loop.c"))
                tiller.export(run, source.with_suffix(".st"))
                print(f"{name}, {agent}:", *closed_loop(plant, run, source), *cost(source), sep="\n  ", flush=True)
    if "shadow" in options.parts:
        shadows(plant, runs, folder, options.logs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("plants", nargs="+", choices=["dryer", "exchanger"])
    parser.add_argument("--agents", nargs="+", default=["pid", "pathwise"])
    parser.add_argument("--parts", nargs="+", choices=["code", "shadow"], default=["code", "shadow"])
    parser.add_argument("--logs", type=int, nargs="+", default=[11, 12, 13, 14, 15], help="the seeds of later logs")
    parser.add_argument("--updates", type=int, help="by default the agent's own budget")
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared")
    parser.add_argument("--runs", type=Path, help="by default a temporary folder")
    options = parser.parse_args()
    logging.getLogger("tiller").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.plants:
            measure(name, options, (options.runs or Path(scratch)) / name)


if __name__ == "__main__":
    main()
