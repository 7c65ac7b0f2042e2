"""The logs as the estimators see them: steps to fit, resampled for each member, and steps held out."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from tiller import nn
from tiller.core import Moments, TillerError, to_torch
from tiller.data import Dataset
from tiller.data.time_limits import at_fixed_length
from tiller.models.state_codec import StateCodec

MEMBERS = 5
_MOST_STEPS, _FEWEST_KEPT, _NEGLIGIBLE = 1_000_000, 20, 1e-3


class FitDiagnostics(NamedTuple):
    """How far a fit can be trusted."""

    converged: bool
    overfit: float
    """How many times larger its errors are on held-out steps than it was led to expect."""

    @classmethod
    def of(cls, converged: bool, held_out: float, expected: float) -> Self:
        """From mean squared errors, in units where the things predicted have a size near 1."""
        return cls(converged, math.sqrt((held_out + _NEGLIGIBLE) / (expected + _NEGLIGIBLE)))


class BootstrapData:
    """Every tensor of steps has a row for each step, whether or not its outcome was logged."""

    def __init__(self, data: Dataset) -> None:
        shuffled = torch.randperm(data.episodes).numpy()
        chosen = shuffled[: max(_FEWEST_KEPT, np.searchsorted(data.lengths[shuffled].cumsum(), _MOST_STEPS, "right"))]
        lengths, terminated = data.lengths[chosen], data.terminated[chosen]
        episode = np.repeat(np.arange(len(chosen)), lengths)
        time = np.arange(lengths.sum()) - (lengths.cumsum() - lengths)[episode]
        steps, rows = data.starts[chosen][episode] + time, data.observation_starts[chosen][episode] + time
        last = time == lengths[episode] - 1
        # The mask beside a final observation may be a stand-in, so such a state is not learned from.
        closed = data.has_final_observation[chosen] & ~terminated & (data.action_masks is None)
        finals = last & closed[episode]

        self.code = StateCodec(data, np.concatenate([rows, rows[finals] + 1]))
        successor = np.where(finals, len(rows) + finals.cumsum() - 1, np.arange(len(rows)) + ~last)
        self.states, self.next_states = self.code.logged[: len(rows)], self.code.logged[successor]
        self.goes_on = to_torch(~last | finals)
        """Whether the next state is known, and the task went on from it."""
        # Where the task always ends at one length, the horizon stops there, and no model has to foresee that end.
        self.ended = to_torch(last & (terminated & ~at_fixed_length(data.lengths, data.terminated)[chosen])[episode])
        self.last = to_torch(last)
        self.rewards = to_torch(data.rewards[steps]).float()
        self.starts = self.states[to_torch(time == 0)]
        """One for each episode, in random order."""

        actions = data.actions[steps]
        self._scale_action = nn.ObservationScaler(data.specs.action, {"": Moments.of(actions)})
        self.actions = self.action_features(to_torch(actions))
        self.width = self.inputs(torch.tensor(0)).numel()

        held = max(2, len(chosen) // 10)
        self.held_out, self.fitted = (to_torch(np.flatnonzero(side)) for side in (episode < held, episode >= held))
        # Each member draws its own episodes with replacement, so their spread covers sampling as well as fitting.
        drawn = torch.randint(held, len(chosen), (MEMBERS, len(chosen) - held)).numpy()
        copies = [np.bincount(each, minlength=len(chosen))[episode] for each in drawn]
        self.resamples = [to_torch(np.repeat(np.arange(len(episode)), count)) for count in copies]

    def action_features(self, actions: Tensor) -> Tensor:
        """From (B, ...) in the logs' units: standardised numbers, or one-hots."""
        if not actions.isfinite().all():
            raise TillerError("The policy gives actions that are not finite, so it has no value to estimate.")
        return self._scale_action(actions).flatten(1)

    def inputs(self, rows: Tensor) -> Tensor:
        """The features of the state and the action of these steps."""
        return torch.cat([self.code.features(self.states[rows]), self.actions[rows]], -1)


def subsample(rows: Tensor, count: int) -> Tensor:
    """At most `count` of `rows`, at random."""
    return rows[torch.randperm(len(rows))[:count]]


def draw(pools: list[Tensor], count: int) -> Tensor:
    """(members, count): steps from each member's own pool."""
    return torch.stack([pool[torch.randint(len(pool), (count,))] for pool in pools])
