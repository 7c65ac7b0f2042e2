"""A plant's episodes as an agent sees them: features of the history, moves, and rewards less the limits' penalty."""

import dataclasses
from typing import Any

import numpy as np

from tiller.core.statistics import Moments
from tiller.core.trees import Array
from tiller.data.dataset import Dataset
from tiller.tasks.features import Features, agent_specs

_PENALTY, _MOST_VALUES = 10, 8_000_000


class HistoryRows:
    """The features of each observation, worked out when they are drawn. Held whole, they would dwarf the log."""

    dtype = np.dtype(np.float64)

    def __init__(self, data: Dataset, features: Features) -> None:
        self._observations, self._features = data.observations, features
        self.shape = (len(data.observations), features.size)
        starts, sizes = data.observation_starts, data.lengths + data.has_final_observation
        # An episode that was cut from the one before starts on that one's final observation, and inherits its history.
        goes_on = np.append(False, (data.observations[starts[1:]] == data.observations[starts[1:] - 1]).all(1))
        goes_on[1:] &= ~data.terminated[:-1]
        distinct = np.ones(len(self), bool)
        distinct[starts[goes_on]] = False
        self._distinct, self._place = np.flatnonzero(distinct), np.cumsum(distinct) - 1
        self._earliest = np.repeat(np.maximum.accumulate(np.where(goes_on, 0, self._place[starts])), sizes)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Array:
        places, earliest = self._place[rows], self._earliest[rows]
        window = np.maximum(places.reshape(-1, 1) + np.arange(1 - self._features.steps, 1), earliest.reshape(-1, 1))
        return self._features(self._observations.take(self._distinct[window], 0)).reshape(*places.shape, -1)


def agent_view(data: Dataset, whole: Dataset | None = None) -> Dataset:
    """`data` itself if it has no task. `whole` is the log that it is a part of, which sets the penalty's scale."""
    if (task := data.task) is None:
        return data
    actions, readings = data.actions, len(task.readings)
    if (limited := np.array([tag.max_move is not None for tag in task.actions.values()])).any():
        rows = data.observation_rows
        actions = actions - limited * data.observations[rows, readings:]
    history = HistoryRows(data, Features(task))
    view = dataclasses.replace(
        data,
        observations=history,
        actions=actions,
        rewards=data.rewards - _penalties(data, whole or data),
        specs=agent_specs(task),
        task=None,
        limit_excess=None,
        baseline=None,
        signals=None,
    )
    some = np.arange(0, len(history), len(history) * history.shape[1] // _MOST_VALUES | 1)
    vars(view)["statistics"] = view.summarise({"": Moments.of(history[some])})
    return view


def limit_weights(data: Dataset) -> Array:
    """Passing a limit by one deviation of its quantity costs ten deviations of the reward, whatever their units."""
    spreads = np.zeros(0) if data.limit_excess is None else data.limit_excess.std(0)
    return _PENALTY * (data.rewards.std() or 1) / np.where(spreads > 0, spreads, np.inf)


def _penalties(data: Dataset, whole: Dataset) -> Array | float:
    return 0.0 if data.limit_excess is None else data.limit_excess.clip(0) @ limit_weights(whole)
