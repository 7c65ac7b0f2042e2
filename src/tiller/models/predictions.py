"""Open-loop predictions of a log, from its own actions and disturbances."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tiller.core.trees import Array
from tiller.models.steps import Memories, thinned
from tiller.simulation.dynamics import Dynamics

_MOST_STARTS, _MOST_VALUES, _CHUNK = 2000, 4_000_000, 256


@dataclass(frozen=True, kw_only=True)
class Predictions:
    """From each of K moments of a log, the measurements over the next steps, in the log's units."""

    names: list[str]
    """Of the measurements."""
    steps: Array
    """(K,): the step of the dataset at which each prediction starts."""
    start: Array
    """(K, measurements): the readings then."""
    predicted: Array
    """(members, K, horizon, measurements)."""
    logged: Array
    """(K, horizon, measurements): what really followed, and NaN past the end of the stretch."""
    outside: Array
    """(K,): whether the model was asked about values outside the range that it was fitted on."""

    @property
    def rmse(self) -> Array:
        """For each measurement, the root mean square error of the members' mean, over all the steps."""
        return np.sqrt(np.nanmean(np.square(self.predicted.mean(0) - self.logged), (0, 1)))

    @property
    def unchanged_rmse(self) -> Array:
        """The same for a forecast of no change."""
        return np.sqrt(np.nanmean(np.square(self.start[:, None] - self.logged), (0, 1)))


def usable_starts(memories: Memories, rows: Tensor, reach: Tensor, horizon: int) -> Tensor:
    """Those of `rows` that are past the warm-up and have a whole horizon ahead, as far as there are any."""
    rows = memories.warm(rows[reach[rows] > 0])
    whole = rows[reach[rows] >= horizon]
    most = min(_MOST_STARTS, max(_MOST_VALUES // (horizon * max(memories.steps.readings, 1)), 1))
    return thinned(whole if len(whole) else rows, most)


@torch.no_grad()
def predict(
    dynamics: Dynamics, memories: Memories, starts: Tensor, reach: Tensor, horizon: int, names: list[str]
) -> Predictions:
    """`reach` is how many steps after each row count."""
    steps, predicted, outside = memories.steps, [], []
    rows = steps.rows[steps.following(starts, horizon)]
    known = torch.arange(horizon) < reach[starts][:, None]
    for at, later in zip(starts.split(_CHUNK), rows.split(_CHUNK), strict=True):
        predicted.append(dynamics.open_loop(memories[at], later[:, 1:-1]))
        outside.append(dynamics.outside(later[:, :-1, :, None]).any(-1))
    readings = steps.codec.readings(rows[..., : steps.readings])
    return Predictions(
        names=names,
        steps=steps.step[starts].numpy(),
        start=readings[:, 0].numpy(),
        predicted=steps.codec.readings(torch.cat(predicted, 1).nan_to_num().clamp(-1e12, 1e12)).numpy(),
        logged=readings[:, 1:].where(known[..., None], torch.nan).numpy(),
        outside=(torch.cat(outside) & known).any(1).numpy(),
    )
