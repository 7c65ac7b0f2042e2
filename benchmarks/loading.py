"""How fast logs load, and how much memory a store needs. Run it in the environment that `make bench` sets up.

Times are processor time on one thread, with the files in the page cache. Memory is read from /proc, so that part needs
Linux, and about 30 GB of free disk.
"""

import argparse
import contextlib
import functools
import io
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import torch
from speed import ACTIONS, EPISODE, OBSERVATIONS, STEPS, d3rlpy, write_log

import tiller

FRAME, STORE_BYTES, TABLE_BLOCK = (64, 64, 3), 10 * 10**9, 100_000


def medians(contenders: list[Callable[[], Any]], rounds: int) -> list[float]:
    """Of the seconds that each contender takes, when they take turns."""

    def seconds(contender: Callable[[], Any]) -> float:
        started = time.process_time()
        with contextlib.redirect_stdout(io.StringIO()):
            kept = contender()  # noqa: F841 (freeing it is not part of loading)
        return time.process_time() - started

    return list(map(statistics.median, zip(*(list(map(seconds, contenders)) for _ in range(rounds)), strict=True)))


def load(path: Path) -> tuple[tiller.Dataset, tuple[str, ...]]:
    data = tiller.load_dataset(path)
    return data, data.warnings


def hdf5(folder: Path, rounds: int) -> None:
    flat, episodic = folder / "d4rl.hdf5", folder / "d3rlpy.h5"
    write_log(flat)

    def theirs_flat() -> Any:
        with h5py.File(flat) as file:
            return d3rlpy.dataset.MDPDataset(**{name: file[name][()] for name in file})

    def theirs_episodic() -> Any:
        with episodic.open("rb") as file:
            return d3rlpy.dataset.ReplayBuffer.load(file, d3rlpy.dataset.InfiniteBuffer())

    with contextlib.redirect_stdout(io.StringIO()), episodic.open("w+b") as file:
        theirs_flat().dump(file)
    for name, peer, path in (("D4RL", theirs_flat, flat), ("d3rlpy 2.x", theirs_episodic, episodic)):
        assert tiller.load_dataset(path).steps == STEPS
        theirs, ours = medians([peer, functools.partial(load, path)], rounds)
        print(f"{STEPS:,} steps, {name} file: d3rlpy {theirs:.3f} s, Tiller {ours:.3f} s, ratio {theirs / ours:.1f}")


def write_table(path: Path, rows: int) -> Path:
    random = np.random.default_rng(0)

    def block(first: int) -> pa.Table:
        names = [*(f"obs_{at}" for at in range(OBSERVATIONS)), *(f"action_{at}" for at in range(ACTIONS)), "reward"]
        episode, step = np.divmod(np.arange(first, first + TABLE_BLOCK), EPISODE)
        numbers = {name: random.standard_normal(TABLE_BLOCK).round(4) for name in names}
        return pa.table({"episode": episode, "step": step, **numbers, "terminated": step == EPISODE - 1})

    writer = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer(path, block(0).schema) as file:
        for first in range(0, rows, TABLE_BLOCK):
            file.write_table(block(first))
    return path


def tables(folder: Path, rounds: int) -> None:
    for suffix in (".csv", ".parquet"):
        paths = [write_table(folder / f"{rows}{suffix}", rows) for rows in (STEPS, 10 * STEPS)]
        load(paths[0])  # So that imports are not timed.
        small, large = medians([functools.partial(load, path) for path in paths], min(rounds, 3))
        print(f"{suffix}: {STEPS:,} rows {small:.2f} s, {10 * STEPS:,} rows {large:.2f} s, ratio {large / small:.1f}")
        for path in paths:
            report_memory(f"Convert {path.name} to a store", "convert", path, "--to", f"{path}.tiller")
            path.unlink()


def store(folder: Path, rounds: int) -> None:
    random, log, kept = np.random.default_rng(0), folder / "frames.h5", folder / "frames.tiller"
    frames = random.integers(0, 256, (EPISODE, *FRAME), np.uint8)
    steps = -(-STORE_BYTES // frames.nbytes) * EPISODE
    with h5py.File(log, "w") as file:
        observations = file.create_dataset("observations", (steps, *FRAME), np.uint8)
        for first in range(0, steps, EPISODE):
            observations[first : first + EPISODE] = frames + np.uint8(first // EPISODE % 256)
        file.update(actions=random.uniform(-1, 1, (steps, ACTIONS)), rewards=random.standard_normal(steps))
        file.update(terminals=np.arange(steps) % EPISODE == EPISODE - 1, timeouts=np.zeros(steps, bool))
    report_memory(f"Convert {steps:,} frames to a store", "convert", log, "--to", kept)
    log.unlink()
    size = sum(file.stat().st_size for file in kept.iterdir()) / 1e9
    flags = ["--data", kept, "--updates", 3, "--threads", 1, "--out", folder / "run"]
    report_memory(f"Train iql for 3 updates on the {size:.2f} GB store", "train", "iql", *flags)


def report_memory(label: str, *arguments: object) -> None:
    """Run a command, and watch the part of its resident memory that is not file cache."""
    peak, command = 0, [sys.executable, "-m", "tiller", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"}) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status))))
            time.sleep(0.01)
    assert process.returncode == 0
    print(f"{label}: peak {peak * 1024 / 1e6:,.0f} MB that is not file cache")


def main() -> None:
    parts = {part.__name__: part for part in (hdf5, tables, store)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--scratch", help="a folder on disk, if the temporary one is in memory")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            parts[name](Path(folder), options.rounds)


if __name__ == "__main__":
    main()
