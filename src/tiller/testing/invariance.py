"""Checks that what an agent learns does not depend on how its logs were written down."""

import dataclasses
from typing import Any, Unpack

import numpy as np

from tiller.core import AgentConfig, TillerError
from tiller.core.trees import Array
from tiller.data import Dataset
from tiller.envs import Actor
from tiller.testing.problems import Level, random_log
from tiller.testing.trials import Experiment, Options, trials

_SCALE, _OFFSET = np.array([1000, 0.01], np.float32), np.array([300, -0.02], np.float32)
_REWARD_HINT = 'Scale rewards with nn.RewardScaler.named("unit-free", setup.statistics).'
_HINTS = {
    "with 100 added to every reward": _REWARD_HINT,
    "with every reward times 1,000": _REWARD_HINT,
    "from readings in other units": "Pass observations through an nn.ObservationScaler, fitted to setup.statistics.",
    "from a log with one reading of -9999": "Take statistics from setup.statistics, which leave such a value out.",
}


def check_invariance(config: AgentConfig, **options: Unpack[Options]) -> None:
    """The agent learns the same whatever the rewards' offset and unit, the readings' units, or one faulty reading.

    No episode of these logs terminates. Options are `check_agent`'s, with `updates` and without `env_steps`.
    """
    if options.get("env_steps") is not None:
        raise TillerError("Invariance is checked on logs alone. Give updates, without env_steps.")
    for trial in trials(config, **options):
        log, *variants = equivalent_logs(Level(trial.actions))
        rows = log.observation_starts[:, None] + np.arange(2)
        usual = _levers(trial, log, rows)
        # A share of how much the policy varies, since one that has learned little differs little. Ties may flip.
        allowed = 0.1 * usual.std() + (0.01 if trial.actions == "discrete" else 1e-4)
        for (change, hint), variant in zip(_HINTS.items(), variants, strict=True):
            if not (gap := np.abs(_levers(trial, variant, rows) - usual).mean()) <= allowed:
                raise trial.failure(
                    f"learns another policy {change}: its actions differ by {gap:.2g} of their range on average, and"
                    f" {allowed:.2g} passes. {hint}"
                )


def equivalent_logs(env: Level) -> list[Dataset]:
    """A log, and then the same log with each change that must not matter."""
    log = random_log(env)
    faulty = log.observations.copy()
    faulty[5, 1] = -9999
    changes: list[dict[str, Any]] = [
        {"rewards": log.rewards + 100},
        {"rewards": log.rewards * 1000},
        {"observations": log.observations * _SCALE + _OFFSET},
        {"observations": faulty},
    ]
    return [log, *(dataclasses.replace(log, **change) for change in changes)]


def _levers(trial: Experiment, log: Dataset, rows: Array) -> Array:
    """What the policy trained on `log` does with the readings in `rows`, one episode to a line."""
    actor, env, levers = Actor(trial.train_on(data=log, updates=trial.updates).policy), Level(trial.actions), []
    for episode, start in zip(rows, log.starts, strict=True):
        actor.reset()
        rewards = [0.0, *log.rewards[start : start + len(episode) - 1]]
        levers += [env.lever(actor(log.observations[row], r)) for row, r in zip(episode, rewards, strict=True)]
    return np.array(levers)
