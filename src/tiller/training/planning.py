"""From an agent's sampling request and the budgets to the phases of a run."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import torch

from tiller import nn
from tiller.core import Agent, RolloutSampling, Setup, TillerError, TransitionSampling
from tiller.data import Dataset, ReplaySampler, make_sampler
from tiller.envs import Collector, make_vector_env
from tiller.envs.making import EnvSource
from tiller.training.loop import Phase
from tiller.training.phases import Offline, OffPolicy, OnPolicy

_log = logging.getLogger("tiller")


def require_budgets_fit(agent: Agent, name: str, setup: Setup, *, has_data: bool, pretrained: bool) -> None:
    """Refuse a budget or a log that this agent has no way to use."""
    request = agent.sampling
    if isinstance(request, RolloutSampling):
        if has_data:
            raise TillerError(f"{name} learns only from its own fresh steps. Use --env-steps, without --data.")
    elif request.replay is None and setup.env_steps:
        raise TillerError(f"{name} learns only from logs. Use --data and --updates, without --env-steps.")
    elif getattr(request, "seed_replay", False) and not (has_data or pretrained):
        raise TillerError(f"{name} starts from logs (--data PATH) or from an earlier run (--init RUN).")
    elif request.replay and request.replay.priority and not isinstance(request, TransitionSampling):
        raise TillerError(f"{name} has no TD errors to prioritise by. Leave --agent.replay.priority at 0.")


def plan_phases(
    agent: Agent,
    setup: Setup,
    data: Dataset | None,
    env: EnvSource | None,
    *,
    pretrained: bool,
    processes: bool,
    device: torch.device,
    folder: Path,
    cleanup: contextlib.ExitStack,
) -> list[Phase]:
    request, phases = agent.sampling, list[Phase]()
    if data is not None and setup.updates and not isinstance(request, RolloutSampling):
        phases.append(Offline(make_sampler(data, request), setup.updates, device))
    if env is None or not setup.env_steps:
        return phases

    def collector(count: int) -> Collector:
        envs = make_vector_env(env, count, processes=processes, steps=setup.env_steps)
        cleanup.callback(envs.close)
        return Collector(envs, agent.policy, _draw_seed(), device)

    if isinstance(request, RolloutSampling):
        return [OnPolicy(collector(request.envs), request.length, setup.env_steps, device)]
    replay = request.replay
    assert replay is not None
    if replay.warmup_steps >= setup.env_steps:
        replay = dataclasses.replace(replay, warmup_steps=setup.env_steps // 2)
        _log.warning(f"The warm-up would take the whole budget, so it is cut to {replay.warmup_steps:,} steps.")
    # Twice, since every step could end an episode, and a final observation takes a row of its own.
    most_rows = 2 * (setup.env_steps + replay.envs + (data.steps if data else 0))
    request = dataclasses.replace(request, replay=dataclasses.replace(replay, capacity=min(replay.capacity, most_rows)))
    sampler = ReplaySampler(setup.specs, request, data=data, folder=folder / "replay", seed=_draw_seed())
    first_policy = None if pretrained or phases else nn.RandomPolicy(setup.specs).to(device)
    return [*phases, OffPolicy(collector(replay.envs), sampler, replay, setup.env_steps, device, first_policy)]


def _draw_seed() -> int:
    # Above the seeds that people evaluate with.
    return int(torch.randint(2**24, 2**31, ()))
