"""Checks that a seed repeats a run, and that saved state carries it on."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Unpack, cast
from unittest import mock

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from tiller.core import (
    Agent,
    AgentConfig,
    Policy,
    Setup,
    Update,
    current_mode,
    execution_mode,
    preserve_rng,
    seed_everything,
)
from tiller.core.runtime.mode import Mode
from tiller.envs import Actor
from tiller.testing.problems import Investment, Problem
from tiller.testing.trials import Experiment, Options, players, trials

# A prime, so that the save falls inside the period of anything that runs every few updates.
_UPDATES_EACH_SIDE = 7


def check_seeding(config: AgentConfig, **options: Unpack[Options]) -> None:
    """One seed gives the same policy to the bit, and another gives a different one. Options are `check_agent`'s."""
    for trial in trials(config, **options):
        brief, policy = trial.train_briefly(Investment)
        if names := _differences(_tensors(policy), _tensors(brief.train(Investment).policy)):
            raise trial.failure(
                f"does not repeat itself for a seed: two runs differ in {names}. Draw from torch's global generator,"
                " or from one seeded by it, and keep no state between runs."
            )
        other = dataclasses.replace(brief, seed=brief.seed + 1).train(Investment).policy
        if not _differences(_tensors(policy), _tensors(other)):
            raise trial.failure("ignores the seed: two seeds gave the same policy. Leave seeding to the run.")


def check_saving(config: AgentConfig, **options: Unpack[Options]) -> None:
    """A loaded policy acts as the trained one did, and a restored agent carries on identically.

    Options are `check_agent`'s.
    """
    for trial in trials(config, **options):
        with _watch(type(config)) as builds:
            _, loaded = trial.train_briefly(Investment)
        watched = next(each for each in reversed(builds) if each.batches)
        before, after = (
            np.concatenate([_actions(player, Investment(trial.actions)) for player in players(policy)])
            for policy in (watched.agent.policy, loaded)
        )
        if not np.allclose(before, after, rtol=0, atol=1e-5):
            raise trial.failure(
                f"acts differently once loaded, by up to {np.abs(before - after).max():.2g}. Keep all that the policy"
                " learns, or takes from `setup.statistics`, in its parameters and buffers."
            )
        with preserve_rng():
            _check_restored_agent(trial, watched)


@dataclasses.dataclass
class _Build:
    agent: Agent
    setup: Setup
    batches: list[tuple[Mode, Any]] = dataclasses.field(default_factory=list)


@contextlib.contextmanager
def _watch(config_type: type[AgentConfig]) -> Iterator[list[_Build]]:
    """Collect the agents that a config class builds, with their first batches, whatever kind they ask for."""
    builds: list[_Build] = []
    build = config_type.build

    def watched_build(config: AgentConfig, setup: Setup) -> Agent:
        seen = _Build(build(config, setup), setup)
        update = seen.agent.update

        def watched_update(batch: Any) -> Update:
            if len(seen.batches) < _UPDATES_EACH_SIDE:
                seen.batches.append((current_mode(), copy.deepcopy(batch)))
            return update(batch)

        patches.enter_context(mock.patch.object(seen.agent, "update", watched_update))
        builds.append(seen)
        return seen.agent

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(config_type, "build", watched_build))
        yield builds


def _check_restored_agent(trial: Experiment, watched: _Build) -> None:
    def learn(agent: Agent, seed: int) -> None:
        seed_everything(seed)
        for mode, batch in itertools.islice(itertools.cycle(watched.batches), _UPDATES_EACH_SIDE):
            with execution_mode(mode):
                agent.update(copy.deepcopy(batch))

    # A fresh agent with budget to spare, since a finished one's learning rate may have decayed to nothing.
    spare = 4 * _UPDATES_EACH_SIDE
    setup = dataclasses.replace(watched.setup, updates=spare, env_steps=spare * watched.setup.env_steps)
    seed_everything(trial.seed)
    original = trial.config.build(setup)
    learn(original, trial.seed)
    restored = trial.config.build(dataclasses.replace(setup, statistics=None))
    restored.load_state_dict({name: tensor.detach().clone() for name, tensor in original.state_dict().items()})
    for agent in (original, restored):
        learn(agent, trial.seed + 1)
    first, second = ({**_tensors(agent.policy), **agent.state_dict()} for agent in (original, restored))
    if names := _differences(first, second):
        raise trial.failure(
            f"does not carry on identically after load_state_dict: the same updates then give different {names}."
            " Put every network, target, optimiser, schedule and counter in state_dict."
        )


def _actions(policy: Policy, env: Problem) -> npt.NDArray[np.float64]:
    actor, chosen = Actor(policy), []
    with preserve_rng():
        seed_everything(0)
        for episode in range(30):
            actor.reset()
            (observation, _), reward, terminated, truncated = env.reset(seed=episode), 0.0, False, False
            while not (terminated or truncated):
                chosen.append(actor(observation, reward))
                observation, earned, terminated, truncated, _ = env.step(chosen[-1])
                reward = float(earned)
    return np.array(chosen, np.float64)


def _tensors(policy: Policy) -> dict[str, Tensor]:
    return cast(nn.Module, policy).state_dict()


def _differences(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> str:
    """The first few names whose tensors differ, or "" if none does."""
    same = {name for name in first.keys() & second.keys() if torch.equal(first[name], second[name])}
    names = sorted((first.keys() | second.keys()) - same)
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
