"""`train`: check everything, build the agent and the phases, then hand over to the loop."""

import contextlib
import dataclasses
import datetime
import logging
from pathlib import Path

import torch

from tiller import nn, optim
from tiller.core import (
    AgentConfig,
    EncoderFactory,
    Setup,
    Specs,
    TillerError,
    preserve_rng,
    report_interval,
    seed_everything,
)
from tiller.core.config import fill_defaults
from tiller.data import Columns, Dataset
from tiller.data.fitting import fit_to_specs
from tiller.data.loading import DataSource, as_dataset
from tiller.envs import EnvOptions, with_options
from tiller.envs.making import EnvSource, env_name, require_fit, specs_from_env
from tiller.training.blueprint import agent_name, describe
from tiller.training.defaults import default_settings
from tiller.training.hardware import default_threads, resolve_device, use_threads
from tiller.training.loop import Task, run_phases
from tiller.training.planning import plan_phases, require_budgets_fit
from tiller.training.progress import Progress
from tiller.training.recorder import Recorder
from tiller.training.run import Run, RunSource, require_unused
from tiller.training.warm_start import WarmStart

_log = logging.getLogger("tiller")


def train(
    agent: AgentConfig,
    *,
    data: DataSource | None = None,
    env: EnvSource | None = None,
    updates: int | None = None,
    env_steps: int | None = None,
    seed: int | None = 0,
    out: RunSource | None = None,
    init: RunSource | None = None,
    preset: str | None = None,
    columns: Columns | None = None,
    env_options: EnvOptions | None = None,
    env_processes: bool = False,
    encoder: EncoderFactory | None = None,
    checkpoint_every: int | None = None,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    device: str = "cpu",
    precision: nn.Precision = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Run:
    """Train `agent` for exactly `updates` updates on `data`, then for exactly `env_steps` steps in `env`.

    Either budget may be left out. Without `env_steps`, `env` only supplies the spaces and is evaluated in, which by
    default happens five times a phase (never, with `eval_episodes=0`). A checkpoint is saved ten times a phase.

    Settings that `agent` was not given come from `preset`, from the run `init` that training starts from, or online
    from the preset for the environment's family, unless `preset` is "none". `encoder` replaces the default encoder of
    every network. All input is checked before the folder `out` is made, and the caller's random generators and thread
    count are left as they were.
    """
    if isinstance(agent, type) or not hasattr(agent, "build"):
        raise TillerError(f"train needs an agent's config, such as tiller.agents.IQLConfig(), but got {agent!r}.")
    counts = {
        "updates": updates,
        "env_steps": env_steps,
        "checkpoint_every": checkpoint_every,
        "eval_every": eval_every,
    }
    for label, count in (counts | {"threads": threads, "eval_episodes": eval_episodes or None}).items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise TillerError(f"{label} must be a whole number from 1 up, got {count!r}.")
    if not updates and not env_steps:
        raise TillerError(
            "Training needs a budget: --updates N with --data PATH, --env-steps N with --env ID, or both."
        )
    for flag, given in (("--updates", updates), ("--columns", columns not in (None, Columns()))):
        if given and data is None:
            raise TillerError(f"{flag} needs logs (--data PATH).")
    for flag, given in (
        ("--env-steps", env_steps),
        ("--eval-every", eval_every),
        ("--env-options", env_options not in (None, EnvOptions())),
    ):
        if given and env is None:
            raise TillerError(f"{flag} needs an environment (--env ID).")
    name = agent_name(type(agent))
    path = Path(out or f"runs/{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}")
    require_unused(path)
    place = resolve_device(device)
    preset, defaults = default_settings(type(agent), preset, env if env_steps else None, init)
    config = fill_defaults(agent, defaults)
    if init is not None and env_options in (None, EnvOptions()):
        env_options = EnvOptions(**Run(init).config["env_options"])
    world = None if env is None else with_options(env, env_options)

    with preserve_rng(), contextlib.ExitStack() as cleanup:
        seed, earlier = seed_everything(seed), None if init is None else WarmStart(init)
        specs, dataset = _specs_and_data(None if data is None else as_dataset(data, columns), world, earlier)
        statistics = dataset.statistics if dataset else None
        setup = Setup(
            specs=specs, updates=updates or 0, env_steps=env_steps or 0, statistics=statistics, encoder=encoder
        )
        with torch.device(place):
            learner = config.build(setup)
        require_budgets_fit(learner, name, setup, has_data=dataset is not None, pretrained=bool(earlier))
        if earlier:
            earlier.load_into(learner, config)
        # An agent may step its policy by hand, as TRPO does, so only parameters outside the policy are suspect.
        in_policy = {id(weight) for _, weight in optim.find_parameters(learner.policy)}
        held = {path: weight for path, weight in optim.find_parameters(learner) if id(weight) not in in_policy}
        if uncovered := [path for path in optim.uncovered_parameters(learner) if path in held]:
            _log.warning(f"No optimiser trains these parameters: {', '.join(uncovered)}.")

        threads = threads or default_threads(learner.sampling, specs)
        cleanup.enter_context(use_threads(threads))
        kernel = nn.choose_kernel(precision, place)
        for module in optim.find_modules(learner):
            nn.use_kernel(module, kernel)
        phases = plan_phases(
            learner,
            setup,
            dataset,
            world,
            pretrained=bool(earlier),
            processes=env_processes,
            device=place,
            folder=path,
            cleanup=cleanup,
        )
        blueprint = describe(config, setup)
        options = counts | {
            "data": dataset and dataset.source,
            "columns": dict(dataset.columns) if dataset else {},
            "env": env if isinstance(env, str) else None,
            "env_options": dataclasses.asdict(env_options or EnvOptions()),
            "init": init and str(Path(init)),
            "preset": preset,
            "eval_episodes": eval_episodes,
            "seed": seed,
            "device": str(place),
            "precision": precision,
            "kernel": str(kernel),
            "threads": threads,
        }
        run = Run._create(path, options | blueprint)
        display = cleanup.enter_context(Progress(progress))
        chosen = f" with the preset {preset}" if preset else ""
        display.say(f"Training {name}{chosen} into {path} ({place}, {kernel}, threads: {threads}).")
        recorder = Recorder(run, learner, phases, blueprint, display)
        tasks = [
            Task(lambda phase: report_interval(phase.budget), recorder.log),
            Task(lambda phase: checkpoint_every or report_interval(phase.budget, 10), recorder.checkpoint),
            Task(lambda phase: 1, display.show),
        ]
        if world is not None and eval_episodes:
            tasks.append(
                Task(
                    lambda phase: eval_every or report_interval(phase.budget, 5),
                    lambda phase: recorder.evaluate(phase, world, eval_episodes),
                )
            )
        run_phases(learner, phases, recorder.record, tasks)
    return run


def _specs_and_data(
    data: Dataset | None, env: EnvSource | None, earlier: WarmStart | None
) -> tuple[Specs, Dataset | None]:
    """An earlier run's specs win over the environment's, and those over what the data suggests."""
    specs, owner = None, ""
    if earlier:
        specs, owner = earlier.specs, "the earlier run"
        if env is not None:
            require_fit(specs, env)
    elif env is not None:
        specs, owner = specs_from_env(env), env_name(env)
    if data is None:
        assert specs is not None
        return specs, None
    data = fit_to_specs(data, specs, owner) if specs else data
    for warning in data.warnings:
        _log.warning(warning)
    return data.specs, data
