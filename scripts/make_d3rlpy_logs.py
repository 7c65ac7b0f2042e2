"""Has d3rlpy 2.x write the small logs in tests/data/io/d3rlpy. Run it in the environment that `make bench` sets up."""

from pathlib import Path

import d3rlpy
import numpy as np

FOLDER = Path(__file__).parents[1] / "tests" / "data" / "io" / "d3rlpy"


def write(name: str, observations: np.ndarray | list[np.ndarray], actions: np.ndarray) -> None:
    """Five steps: an episode of two that terminates, and one of three that times out."""
    flags = {"terminals": np.array([0, 1, 0, 0, 0]), "timeouts": np.array([0, 0, 0, 0, 1])}
    log = d3rlpy.dataset.MDPDataset(observations, actions, np.float32([1, 2, 3, 4, 5]), **flags)
    with (FOLDER / name).open("w+b") as file:
        log.dump(file)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    vectors = np.arange(10, dtype=np.float32).reshape(5, 2)
    write("continuous.h5", vectors, vectors / 4 - 1)
    write("tuples.h5", [vectors, np.arange(60, dtype=np.uint8).reshape(5, 3, 2, 2)], np.array([0, 2, 1, 1, 0]))
