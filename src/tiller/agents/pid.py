"""A PID for each setpoint, with feed-forward: paired by the model's gains, and tuned by gradients through it."""

from typing import ClassVar

import numpy as np
import torch

from tiller.agents._model_based import ModelBasedConfig, PathwiseLearner, model_setup, positions_in
from tiller.core import Positive, Setup, TillerError, settings
from tiller.core.messages import counted
from tiller.core.trees import Array
from tiller.nn.policies.pid import PIDPolicy, Wiring
from tiller.simulation.simulators import Plant, PlantSimulator
from tiller.tasks import Task


@settings
class PIDConfig(ModelBasedConfig):
    """PID loops with feed-forward, tuned in a model of the plant."""

    learning_rate: Positive = 0.1
    """Adam's rate at first, for the logarithms of the gains and times. It falls to zero along a line."""
    derivative: bool = True
    """Give each loop a derivative term. Without it they are PI loops."""
    feed_forward: bool = True
    """Let each measured disturbance move the actions at once."""

    default_updates: ClassVar = (200, 200)
    stored_settings: ClassVar = ("derivative", "feed_forward")

    def build(self, setup: Setup) -> PathwiseLearner:
        setup = model_setup(setup)
        if setup.task is None or not setup.task.setpoints:
            raise TillerError("pid needs a task with [setpoints], to know which loops to close. Give --task FILE.")
        if setup.encoder:
            raise TillerError("pid has no network, so it takes no encoder.")
        task = setup.task
        if len(task.setpoints) > len(task.actions):
            raise TillerError(
                f"pid gives each setpoint an action of its own, and the task has {len(task.setpoints)} setpoints"
                f" for {counted(len(task.actions), 'action')}. Leave some out, or train pathwise."
            )
        names = task.observed
        wiring = Wiring(
            measurements=[names.index(tag.of) for tag in task.setpoints.values()],
            errors=slice(len(names), len(names) + len(task.setpoints)),
            disturbances=slice(len(task.readings) - len(task.disturbances), len(task.readings)),
            positions=positions_in(task),
            moves=[tag.max_move is not None for tag in task.actions.values()],
        )
        policy = PIDPolicy(setup.specs, wiring)
        if setup.plant:
            self._start(policy, task, setup.plant)
        return PathwiseLearner(self, setup, policy)

    def _start(self, policy: PIDPolicy, task: Task, plant: Plant) -> None:
        """Pair the loops, and give each a cautious tuning from its step response."""
        assert isinstance(plant.simulator, PlantSimulator)
        centre, spread = (each.numpy() for each in (plant.simulator.codec.centre, plant.simulator.codec.spread))
        measured, count = list(policy.wiring.measurements), len(task.actions)
        responses = plant.responses[:, measured, : plant.horizon + 1].numpy().transpose(1, 0, 2)
        paired = pair_loops(responses[..., -1] * spread[-count:] / spread[measured, None])
        start = np.array([first_tuning(responses[loop, action]) for loop, action in enumerate(paired)]).T
        start[2] *= self.derivative
        feed_unit = spread[-count:][paired] / spread[len(task.measurements) : -count, None] / 4
        values = {"start": start, "feed_unit": feed_unit * self.feed_forward, "pairing": np.eye(count)[paired]}
        for name, value in (values | {"bias": centre[-count:]}).items():
            policy.get_buffer(name).copy_(torch.from_numpy(value))


def pair_loops(gains: Array) -> Array:
    """The action for each loop, from standardised gains (loops, actions), by the relative gain array (Bristol, 1966).

    A relative gain near 1 means that a loop acts alike whether the others are open or closed. A negative one means that
    its sign turns round, so it is the last resort.
    """
    from scipy.optimize import linear_sum_assignment

    relative = gains * np.linalg.pinv(gains).T
    return linear_sum_assignment(np.abs(np.log(relative.clip(1e-6))))[1]


def first_tuning(response: Array) -> tuple[float, float, float]:
    """The gain, and the integral and derivative times in steps, from the steepest tangent (after Skogestad, 2003)."""
    sign = float(np.sign(response[-1])) or 1.0
    rise, span = sign * response, max(len(response) // 20, 1)
    slopes = (rise[span:] - rise[:-span]) / span
    at = int(np.argmax(slopes >= 0.9 * slopes.max()))
    if slopes[at] <= 0:
        return 0.0, 1.0, 1.0
    delay = max(at - rise[at] / slopes[at], 0) + 1
    return sign * 0.3 / (slopes[at] * delay), float(np.clip(rise[-1] / slopes[at], 1, 10 * delay)), delay / 8
