"""PID loops in velocity form, with feed-forward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tiller.core.batches import Decision, Step
from tiller.core.specs import Specs
from tiller.core.trees import Tree

DERIVATIVE_RATIO = 10
"""The derivative time over the time constant of the derivative's filter."""


class Wiring(NamedTuple):
    """Where a vector observation holds what the loops read."""

    measurements: Sequence[int]
    """One for each loop."""
    errors: slice
    disturbances: slice
    positions: slice | None
    moves: Sequence[bool]
    """For each action, whether the policy gives its move. Otherwise it gives its position."""


class Tuning(NamedTuple):
    """For each loop, in the plant's units, with times in steps."""

    gain: Tensor
    integral_time: Tensor
    derivative_time: Tensor
    feed_forward: Tensor
    """(disturbances, loops)."""


class PIDPolicy(nn.Module):
    """Each loop moves its action by K (de + e / Ti - Td d(slope)) + F dd, where d() is the change since the last step.

    The error e is the setpoint less the measurement. The derivative acts on the measurement's filtered slope, so a
    setpoint's step gives it no kick. A move that meets a limit is cut short and forgotten, so nothing winds up.
    Where the positions in force are not observed, it starts as a positional PID from `bias`.
    """

    def __init__(self, specs: Specs, wiring: Wiring) -> None:
        super().__init__()
        self.specs, self.wiring = specs, wiring
        loops, actions = len(wiring.measurements), len(wiring.moves)
        self._disturbances = wiring.disturbances.stop - wiring.disturbances.start
        self.logs = nn.Parameter(torch.zeros(3, loops))
        """Of the gain and the two times, against `start`."""
        self.feed = nn.Parameter(torch.zeros(self._disturbances, loops))
        self.start = nn.Buffer(torch.ones(3, loops, dtype=torch.float64))
        self.feed_unit = nn.Buffer(torch.zeros(self._disturbances, loops, dtype=torch.float64))
        self.pairing = nn.Buffer(torch.eye(loops, actions, dtype=torch.float64))
        self.bias = nn.Buffer(torch.zeros(actions, dtype=torch.float64))
        self.measured = nn.Buffer(torch.tensor(wiring.measurements), persistent=False)
        self.gives_position = nn.Buffer(1 - torch.tensor(wiring.moves, dtype=torch.float64), persistent=False)
        bounds = (torch.tensor(getattr(specs.action, end).tolist(), dtype=torch.float64) for end in ("low", "high"))
        self.low, self.high = (nn.Buffer(each, persistent=False) for each in bounds)

    @property
    def tuning(self) -> Tuning:
        gain, integral_time, derivative_time = (self.start * self.logs.to(self.start.dtype).exp()).unbind()
        return Tuning(gain, integral_time, derivative_time, self.feed_unit * self.feed.to(self.start.dtype))

    def initial_state(self, batch: int) -> Tree:
        state = {name: self.start.new_zeros(batch, len(self.measured)) for name in ("error", "measurement", "slope")}
        state["started"] = self.start.new_zeros(batch, 1)
        if self._disturbances:
            state["disturbances"] = self.start.new_zeros(batch, self._disturbances)
        if self.wiring.positions is None:
            state["position"] = self.bias.repeat(batch, 1)
        return state

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        seen, wiring, started = step.observation.to(self.start.dtype), self.wiring, state["started"]
        gain, integral_time, derivative_time, feed_forward = self.tuning
        error, measurement = seen[:, wiring.errors], seen.index_select(1, self.measured)
        bend = (started * (measurement - state["measurement"]) - state["slope"]) / (
            1 + derivative_time / DERIVATIVE_RATIO
        )
        change = error - state["error"] if wiring.positions is None else started * (error - state["error"])
        move = gain * (change + error / integral_time - derivative_time * bend)
        reached = {"error": error, "measurement": measurement, "slope": state["slope"] + bend}
        reached["started"] = torch.ones_like(started)
        if self._disturbances:
            reached["disturbances"] = seen[:, wiring.disturbances]
            move = move + (started * (reached["disturbances"] - state["disturbances"])) @ feed_forward
        position = state["position"] if wiring.positions is None else seen[:, wiring.positions]
        action = (move @ self.pairing + self.gives_position * position).clamp(self.low, self.high)
        if wiring.positions is None:
            reached["position"] = action
        return Decision(action=action, state=reached)
