"""`train`: check everything, build the agent and the phases, then hand over to the loop."""

import dataclasses
import datetime
import logging
from pathlib import Path

import torch

from tiller import nn, optim
from tiller.core import AgentConfig, EncoderFactory, Setup, TillerError, preserve_rng, report_interval, seed_everything
from tiller.data import Columns, make_sampler
from tiller.data.fitting import fit_to_specs
from tiller.data.loading import DataSource, as_dataset
from tiller.envs.making import EnvSource, env_name, specs_from_env
from tiller.training.blueprint import agent_name, describe
from tiller.training.hardware import default_threads, resolve_device, use_threads
from tiller.training.loop import Task, run_phases
from tiller.training.phases import Offline
from tiller.training.progress import Progress
from tiller.training.recorder import Recorder
from tiller.training.run import Run, RunSource, require_unused

_log = logging.getLogger("tiller")


def train(
    agent: AgentConfig,
    *,
    data: DataSource | None = None,
    env: EnvSource | None = None,
    updates: int | None = None,
    seed: int | None = 0,
    out: RunSource | None = None,
    columns: Columns | None = None,
    encoder: EncoderFactory | None = None,
    checkpoint_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    device: str = "cpu",
    precision: nn.Precision = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Run:
    """Train `agent` on `data` for exactly `updates` updates, and return the run folder `out`.

    `env` is optional: it supplies the spaces, and is evaluated in five times a run (never, with `eval_episodes=0`).
    A checkpoint is saved ten times a run. `encoder` replaces the default encoder of every network. All input is
    checked before the folder is made, and the caller's random generators and thread count are left as they were.
    """
    if isinstance(agent, type) or not hasattr(agent, "build"):
        raise TillerError(f"train needs an agent's config, such as tiller.agents.IQLConfig(), but got {agent!r}.")
    if data is None or updates is None:
        raise TillerError("Training needs logs (--data PATH) and a budget (--updates N).")
    counts = {"updates": updates, "checkpoint_every": checkpoint_every, "eval_every": eval_every, "threads": threads}
    for name, count in (counts | {"eval_episodes": eval_episodes or None}).items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise TillerError(f"{name} must be a whole number from 1 up, got {count!r}.")
    if eval_every and env is None:
        raise TillerError("--eval-every needs an environment to evaluate in (--env ID).")
    path = Path(out or f"runs/{agent_name(type(agent))}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    require_unused(path)
    place = resolve_device(device)

    with preserve_rng():
        seed = seed_everything(seed)
        dataset = as_dataset(data, columns)
        if env is not None:
            dataset = fit_to_specs(dataset, specs_from_env(env), env_name(env))
        for warning in dataset.warnings:
            _log.warning(warning)
        setup = Setup(specs=dataset.specs, updates=updates, statistics=dataset.statistics, encoder=encoder)
        with torch.device(place):
            learner = agent.build(setup)
        if uncovered := optim.uncovered_parameters(learner):
            _log.warning(f"No optimiser trains these parameters: {', '.join(uncovered)}.")
        phases = [Offline(make_sampler(dataset, learner.sampling), updates, place)]

        threads = threads or default_threads(learner.sampling, setup.specs)
        with use_threads(threads), Progress(progress) as display:
            kernel = nn.choose_kernel(precision, place)
            for module in optim.find_modules(learner):
                nn.use_kernel(module, kernel)
            blueprint = describe(agent, setup)
            options = counts | {
                "data": dataset.source,
                "columns": dataclasses.asdict(columns) if columns else None,
                "env": env if isinstance(env, str) else None,
                "eval_episodes": eval_episodes,
                "seed": seed,
                "device": str(place),
                "precision": precision,
                "kernel": str(kernel),
                "threads": threads,
            }
            run = Run._create(path, options | blueprint)
            display.say(f"Training {blueprint['agent']} into {path} ({place}, {kernel}, threads: {threads}).")
            recorder = Recorder(run, learner, phases, blueprint, display)
            tasks = [
                Task(lambda phase: report_interval(phase.budget), recorder.log),
                Task(lambda phase: checkpoint_every or report_interval(phase.budget, 10), recorder.checkpoint),
                Task(lambda phase: 1, display.show),
            ]
            if env is not None and eval_episodes:
                tasks.append(
                    Task(
                        lambda phase: eval_every or report_interval(phase.budget, 5),
                        lambda phase: recorder.evaluate(phase, env, eval_episodes),
                    )
                )
            run_phases(learner, phases, recorder.record, tasks)
    return run
