"""A small plant log whose every number is known: a tank with three steps of dead time, logged once a minute."""

import csv
import itertools
from datetime import datetime, timedelta

import numpy as np

import tiller

START = datetime(2026, 3, 2)
HEADER = ["Time", "LIC1.PV", "LIC1.SP", "LIC1.OP", "FI2.PV", "LIC1.MODE"]
KEYS = {
    "time": "Time",
    "reward": "-abs(target - next(level)) - 0.1 * abs(valve - prev(valve))",
    "history": 4,
    "episode": 50,
    "measurements": {"level": "LIC1.PV"},
    "setpoints": {"target": {"column": "LIC1.SP", "of": "level"}},
    "disturbances": {"inflow": "FI2.PV"},
    "actions": {"valve": {"column": "LIC1.OP", "low": 0, "high": 100, "max_move": 2}},
    "signals": {"mode": "LIC1.MODE"},
}


def task(**changes):
    return tiller.Task(**KEYS | changes)


def rows(count=200, seed=0, dither=1.5, delay=3):
    """Under a PI loop, with `dither` added to its moves."""
    random, level, valves, table, before = np.random.default_rng(seed), 50.0, [50.0] * delay, [], 0.0
    for step in range(count):
        target, inflow = 45.0 + 10 * (step // 60 % 2), round(random.normal(10, 0.3), 2)
        seen = round(level + random.normal(0, 0.05), 2)
        move = 0.3 * (target - seen - before) + 0.03 * (target - seen) + dither * random.normal()
        valves.append(round(float(np.clip(valves[-1] + move, 0, 100)), 2))
        table.append(
            [START + timedelta(minutes=step), seen, target, valves[-1], inflow, "MAN" if step < 30 else "AUTO"]
        )
        level, before = level + (valves.pop(0) + inflow - 10 - level) / 8, target - seen
    return table


def write(path, table, header=HEADER, encoding="utf-8", **dialect):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows([header, *table])
    return path


def readings(table):
    """What a controller is given at each row but the first: the readings, and the position set the row before."""
    return [
        {"level": row[1], "target": row[2], "inflow": row[4], "valve": before[3]}
        for before, row in itertools.pairwise(table)
    ]
