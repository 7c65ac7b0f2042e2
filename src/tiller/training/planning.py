"""From an agent's sampling request and the budgets to the phases of a run."""

import contextlib
import dataclasses
import logging
from pathlib import Path

import torch

from tiller import nn
from tiller.core import Agent, AgentConfig, RolloutSampling, Setup, TillerError, TransitionSampling, to_torch
from tiller.core.ranks import rank, world_size
from tiller.data import Dataset, ReplaySampler, make_sampler
from tiller.data.plant.agent_view import HistoryRows
from tiller.data.plant.summary import PlantSummary
from tiller.envs import Collector, make_vector_env
from tiller.envs.making import EnvSource
from tiller.training.cluster import connected
from tiller.training.loop import Phase
from tiller.training.options import Options
from tiller.training.parallel import share_of
from tiller.training.phases import Offline, OffPolicy, OnPolicy
from tiller.training.remote import RemoteCollectors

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


def require_reward(config: AgentConfig, name: str, summary: PlantSummary) -> None:
    if summary.baseline_reward is None and not (name == "bc" and getattr(config, "best_fraction", 1) == 1):
        raise TillerError(f"{name} needs rewards, and the log has no reward column. Add `reward` to the task.")


def plan_phases(
    agent: Agent,
    setup: Setup,
    data: Dataset | None,
    env: EnvSource | None,
    options: Options,
    *,
    address: str | None,
    device: torch.device,
    folder: Path,
    cleanup: contextlib.ExitStack,
) -> list[Phase]:
    request, phases, steps = share_of(agent.sampling), list[Phase](), setup.env_steps
    if data is not None and setup.updates and not isinstance(request, RolloutSampling):
        phases.append(Offline(make_sampler(_placed(data, device), request), setup.updates, device))
    _require_one_way_to_share(options, address)
    if env is None or not steps:
        return phases

    def collector(count: int) -> Collector | RemoteCollectors:
        if options.collectors:
            ray = cleanup.enter_context(connected(address, options.collectors))
            remote = RemoteCollectors(ray, options.collectors, agent.policy, env, count, _draw_seed())
            return cleanup.enter_context(contextlib.closing(remote))
        envs = make_vector_env(env, count, processes=options.env_processes, steps=steps // world_size())
        cleanup.callback(envs.close)
        return Collector(envs, agent.policy, _draw_seed(), device)

    if isinstance(request, RolloutSampling):
        if request.envs % (options.collectors or 1):
            raise TillerError(f"The agent's {request.envs} envs must be a multiple of --collectors.")
        return [OnPolicy(collector(request.envs), request.length, steps, device)]
    replay = request.replay
    assert replay is not None
    if replay.warmup_steps >= steps:
        replay = dataclasses.replace(replay, warmup_steps=steps // 2)
        _log.warning(f"The warm-up would take the whole budget, so it is cut to {replay.warmup_steps:,} steps.")
    seed, source = _draw_seed(), collector(replay.envs)
    # Twice, since every step could end an episode, and a final observation takes a row of its own.
    rows = min(replay.capacity, 2 * (steps + source.lanes + (data.steps if data else 0)))
    request = dataclasses.replace(request, replay=dataclasses.replace(replay, capacity=rows, envs=source.lanes))
    files = folder / (f"replay-{rank()}" if rank() else "replay")
    sampler = ReplaySampler(setup.specs, request, data=data, folder=files, seed=seed)
    first_policy = None if options.init or phases else nn.RandomPolicy(setup.specs).to(device)
    return [*phases, OffPolicy(source, sampler, replay, steps, device, first_policy)]


def _require_one_way_to_share(options: Options, address: str | None) -> None:
    if (options.env_steps or 0) % world_size():
        raise TillerError(f"The {world_size()} ranks share --env-steps evenly, so it must be a multiple of that.")
    if options.collectors and (world_size() > 1 or options.env_processes):
        raise TillerError(
            "--collectors feed one learner from their own processes. Leave out torchrun and --env-processes."
        )
    if address and not options.collectors:
        raise TillerError("--address is where --collectors run. Say how many.")


def _placed(data: Dataset, device: torch.device) -> Dataset:
    """The logs, with their observations on a GPU if they take under half of its free memory."""
    if device.type != "cuda" or isinstance(data.observations, HistoryRows):
        return data
    if 2 * sum(column.nbytes for column in data.arrays.values()) > torch.cuda.mem_get_info(device)[0]:
        return data
    return dataclasses.replace(data, observations=to_torch(data.observations, device))


def _draw_seed() -> int:
    # Above the seeds that people evaluate with.
    return int(torch.randint(2**24, 2**31, ()))
