"""Which episodes of a log are trained on, and which are held out for validation."""

import dataclasses

import numpy as np
import optree

from tiller.core import TillerError
from tiller.core.trees import Array
from tiller.data.dataset import TASK_ARRAYS, Dataset

USUAL_SHARE, _MOST_COPIED = 0.05, 500_000_000


def train_validation_split(
    data: Dataset | None, share: float | None, *, has_env: bool
) -> tuple[Dataset | None, Dataset | None]:
    """The episodes to train on, and those held out. They are the same for every seed, so that runs can be compared."""
    usual = 0 if has_env else USUAL_SHARE
    count = int((usual if share is None else share) * data.episodes + 1e-9) if data else 0
    if data is None or not count:
        if share:
            raise TillerError(f"--held-out {share:g} is less than one episode of these logs.")
        return data, None
    if sum(column.nbytes for column in data.arrays.values()) > _MOST_COPIED:
        held = np.arange(data.episodes) >= data.episodes - count  # Both sides are then views.
    else:  # The best episode sets a Decision Transformer's target, so it is trained on.
        others = np.delete(np.arange(data.episodes), data.returns.argmax())
        held = np.isin(np.arange(data.episodes), np.random.default_rng(0).permutation(others)[:count])
    return select_episodes(data, ~held), select_episodes(data, held)


def select_episodes(data: Dataset, kept: Array) -> Dataset:
    steps, rows = (
        _index(np.repeat(kept, sizes)) for sizes in (data.lengths, data.lengths + data.has_final_observation)
    )
    return dataclasses.replace(
        data,
        observations=optree.tree_map(lambda column: column[rows], data.observations),
        action_masks=None if data.action_masks is None else data.action_masks[rows],
        actions=data.actions[steps],
        rewards=data.rewards[steps],
        **{name: values[steps] for name in TASK_ARRAYS if (values := getattr(data, name)) is not None},
        lengths=data.lengths[kept],
        terminated=data.terminated[kept],
        has_final_observation=data.has_final_observation[kept],
    )


def _index(chosen: Array) -> Array | slice:
    places = np.flatnonzero(chosen)
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] < len(places) else places
