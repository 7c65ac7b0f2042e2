"""Observations and masks as rows of numbers that a model can predict, and back."""

import numpy as np
import torch
from torch import Tensor

from tiller.core import Box, Moments, Step, lookup, spec_leaves
from tiller.core.trees import Array, unflatten_dotted
from tiller.data.dataset import Dataset

_MOST_LEVELS, _MOST_COMBINATIONS = 64, 256


class StateCodec:
    """A state is its standardised readings, then the number of each of its symbols.

    Columns that switch among few values, and masks, are not readings: half a switch is no state. Together they form
    one symbol if few of their combinations were logged, so that only those are predicted. Otherwise each is a symbol.
    """

    def __init__(self, data: Dataset, rows: Array) -> None:
        """`logged` holds the states of the observations numbered `rows`."""
        self._spec, self._leaves = data.specs.observation, spec_leaves(data.specs.observation)
        parts = [lookup(data.observations, path)[rows] for path in self._leaves]
        declared = [not isinstance(leaf, Box) for leaf in self._leaves.values()]
        self._masked = data.action_masks is not None
        if data.action_masks is not None:
            parts, declared = [*parts, data.action_masks[rows]], [*declared, True]
        self._shapes = [part.shape[1:] for part in parts]
        self._widths = [part[0].size for part in parts]
        table = np.concatenate([part.reshape(len(rows), -1) for part in parts], 1, dtype=np.float64)

        levels = np.array([len(np.unique(column)) for column in table.T])
        few = levels <= np.clip(len(rows) // 10, 2, _MOST_LEVELS)
        episodes = np.searchsorted(data.observation_starts, rows, side="right")
        few[few] = [_is_switched(column, episodes) for column in table.T[few]]
        few |= np.repeat(declared, self._widths)
        groups = [np.flatnonzero(few)] if few.any() else []
        found = [_symbols(table[:, columns]) for columns in groups]
        if found and len(found[0][0]) > max(_MOST_COMBINATIONS, levels[few].max()):
            groups = list(groups[0][:, None])
            found = [_symbols(table[:, columns]) for columns in groups]

        moments = Moments.of(table)
        spread = np.where(levels > 1, moments.std, 1)
        self.readings, self.sizes = int((~few).sum()), tuple(len(values) for values, _ in found)
        self._centre, self._spread = torch.from_numpy(moments.mean[~few]), torch.from_numpy(spread[~few])
        self._whole = torch.from_numpy((table[:, ~few] % 1 == 0).all(0))
        self._order = torch.from_numpy(np.argsort(np.concatenate([np.flatnonzero(~few), *groups])))
        self._values = [torch.from_numpy(values) for values, _ in found]
        # A one-hot tells symbols apart, and their values let a network see which are alike.
        self._features = [
            torch.from_numpy(np.hstack([np.eye(len(values)), (values - moments.mean[at]) / spread[at]])).float()
            for (values, _), at in zip(found, groups, strict=True)
        ]
        scaled = (table[:, ~few] - moments.mean[~few]) / spread[~few]
        self.logged = torch.from_numpy(np.column_stack([scaled, *(numbers for _, numbers in found)])).float()

    def features(self, states: Tensor) -> Tensor:
        """What a network is shown of states (..., size)."""
        return self._expand(states[..., : self.readings], states, self._features)

    def step(self, states: Tensor, reward: Tensor) -> Step:
        """What a policy is shown of states (B, size), in the logs' units."""
        readings = self._centre + self._spread * states[:, : self.readings]
        table = self._expand(readings.round().where(self._whole, readings), states, self._values)[:, self._order]
        parts = [
            part.reshape(len(table), *shape)
            for part, shape in zip(table.split(self._widths, 1), self._shapes, strict=True)
        ]
        mask = parts.pop().bool() if self._masked else None
        if mask is not None:
            mask |= ~mask.any(-1, keepdim=True)  # Flags that are predicted one by one may all come out unset.
        leaves = {
            path: part.to(getattr(torch, leaf.dtype) if isinstance(leaf, Box) else torch.long)
            for (path, leaf), part in zip(self._leaves.items(), parts, strict=True)
        }
        return Step(observation=unflatten_dotted(self._spec, leaves), reward=reward, action_mask=mask)

    def _expand(self, readings: Tensor, states: Tensor, tables: list[Tensor]) -> Tensor:
        symbols = states[..., self.readings :].long().unbind(-1)
        return torch.cat([readings, *(table[symbol] for table, symbol in zip(tables, symbols, strict=True))], -1)


def _is_switched(column: Array, episodes: Array) -> bool:
    """Whether episodes move among shared values. Those of a set-point would be new to the fit in a held-out episode."""
    visits = np.unique(np.column_stack([episodes, column]), axis=0)
    _, visitors = np.unique(visits[:, 1], return_counts=True)
    return len(visits) > len(np.unique(episodes)) and bool((visitors > 1).mean() >= 0.5)


def _symbols(columns: Array) -> tuple[Array, Array]:
    """The different rows, and the number of each row among them."""
    values, numbers = np.unique(columns, axis=0, return_inverse=True)
    return values, numbers.ravel()
