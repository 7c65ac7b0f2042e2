"""Fitting a codec to the logs: the scale of each column, and which columns are symbols."""

import numpy as np
import torch

from tiller import nn
from tiller.core import Box, Moments, lookup, spec_leaves, to_torch
from tiller.core.trees import Array, map_tree
from tiller.data.dataset import Dataset
from tiller.simulation.codecs import PlantCodec, StateCodec, StateLayout, flatten_observation

_MOST_LEVELS, _MOST_COMBINATIONS = 64, 256


def fit_plant_codec(data: Dataset) -> PlantCodec:
    assert data.task is not None
    codec = PlantCodec(data.task)
    measurements, _, disturbances, _ = np.split(data.observations, np.cumsum(codec.sizes[:3]), 1)
    moments = [Moments.of(each) for each in (measurements, disturbances, data.actions)]
    steady: list[Array | float] = [1.0, 1.0, np.array([(tag.high - tag.low) / 4 for tag in data.task.actions.values()])]
    spreads = [np.where(each.max > each.min, each.std, other) for each, other in zip(moments, steady, strict=True)]
    codec.centre.copy_(to_torch(np.concatenate([each.mean for each in moments])))
    codec.spread.copy_(to_torch(np.concatenate(spreads)))
    return codec


def fit_state_codec(data: Dataset, rows: Array) -> StateCodec:
    """From the observations numbered `rows`.

    Columns that switch among few values, and masks, are not readings: half a switch is no state. Together they form
    one symbol if few of their combinations were logged, so that only those are predicted. Otherwise each is a symbol.
    """
    observations, masks = to_torch(map_tree(lambda each: each[rows], (data.observations, data.action_masks)))
    table, mask = flatten_observation(data.specs, observations, masks).numpy(), 0 if masks is None else masks.shape[1]
    leaves = spec_leaves(data.specs.observation)
    declared = [not isinstance(leaf, Box) for leaf in leaves.values()]
    declared_columns = np.repeat([*declared, True], [*(lookup(observations, at)[0].numel() for at in leaves), mask])

    levels = np.array([len(np.unique(column)) for column in table.T])
    few = levels <= np.clip(len(rows) // 10, 2, _MOST_LEVELS)
    episodes = np.searchsorted(data.observation_starts, rows, side="right")
    few[few] = [_is_switched(column, episodes) for column in table.T[few]]
    few |= declared_columns
    groups = [np.flatnonzero(few)] if few.any() else []
    values = [np.unique(table[:, columns], axis=0) for columns in groups]
    if values and len(values[0]) > max(_MOST_COMBINATIONS, levels[few].max()):
        groups = list(groups[0][:, None])
        values = [np.unique(table[:, columns], axis=0) for columns in groups]

    layout = StateLayout(
        readings=tuple(np.flatnonzero(~few).tolist()),
        groups=tuple(tuple(columns.tolist()) for columns in groups),
        sizes=tuple(map(len, values)),
        mask=mask,
    )
    codec, moments = StateCodec(data.specs, layout), Moments.of(table)
    codec.centre.copy_(to_torch(moments.mean[codec.order]))
    codec.spread.copy_(to_torch(np.where(levels > 1, moments.std, 1)[codec.order]))
    codec.whole.copy_(to_torch((table[:, ~few] % 1 == 0).all(0)))
    if values:
        codec.values.copy_(torch.block_diag(*to_torch(values)))
    codec.scale_action = nn.ObservationScaler(data.specs.action, {"": Moments.of(data.actions)})
    return codec


def _is_switched(column: Array, episodes: Array) -> bool:
    """Whether episodes move among shared values. Those of a set-point would be new to the fit in a held-out episode."""
    visits = np.unique(np.column_stack([episodes, column]), axis=0)
    _, visitors = np.unique(visits[:, 1], return_counts=True)
    return len(visits) > len(np.unique(episodes)) and bool((visitors > 1).mean() >= 0.5)
