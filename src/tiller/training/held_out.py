"""Episodes that are kept out of training, and the agent's own metrics on them."""

import dataclasses
from collections import defaultdict
from typing import cast

import numpy as np
import optree
import torch

from tiller.core import Agent, TillerError, execution_mode, preserve_rng, seed_everything, to_torch
from tiller.core.sampling import StoreSampling
from tiller.data import Dataset, make_sampler
from tiller.data.dataset import Array

USUAL_SHARE, _BATCHES, _MOST_COPIED = 0.05, 4, 500_000_000


def split(data: Dataset | None, share: float | None, *, has_env: bool) -> tuple[Dataset | None, Dataset | None]:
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
    return _only(data, ~held), _only(data, held)


class HeldOut:
    """Measures by updating a `twin` from the agent's state, on the same few batches each time."""

    def __init__(self, data: Dataset, agent: Agent, twin: Agent, device: torch.device) -> None:
        sampler = make_sampler(data, cast(StoreSampling, agent.sampling), torch.Generator().manual_seed(0))
        self._agent, self._twin = agent, twin
        self._batches = [to_torch(sampler.sample(), device) for _ in range(_BATCHES)]

    def __call__(self) -> dict[str, float]:
        found, state = defaultdict(list), self._agent.state_dict()
        with preserve_rng(), execution_mode("pretrain"):
            seed_everything(0)
            for batch in self._batches:
                self._twin.load_state_dict(state)
                for name, value in self._twin.update(batch).metrics.items():
                    found[f"held_out_{name}"].append(float(value.detach()))
        return {name: float(np.mean(values)) for name, values in found.items()}


def _only(data: Dataset, kept: Array) -> Dataset:
    steps, rows = (
        _index(np.repeat(kept, sizes)) for sizes in (data.lengths, data.lengths + data.has_final_observation)
    )
    return dataclasses.replace(
        data,
        observations=optree.tree_map(lambda column: column[rows], data.observations),
        action_masks=None if data.action_masks is None else data.action_masks[rows],
        actions=data.actions[steps],
        rewards=data.rewards[steps],
        limit_excess=None if data.limit_excess is None else data.limit_excess[steps],
        baseline=None if data.baseline is None else data.baseline[steps],
        lengths=data.lengths[kept],
        terminated=data.terminated[kept],
        has_final_observation=data.has_final_observation[kept],
    )


def _index(chosen: Array) -> Array | slice:
    places = np.flatnonzero(chosen)
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] < len(places) else places
