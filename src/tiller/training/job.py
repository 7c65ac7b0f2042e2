"""From settled settings to a finished run: build the agent and the phases, then hand over to the loop."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tiller import nn, optim
from tiller.core import (
    Agent,
    AgentConfig,
    Batch,
    EncoderFactory,
    Setup,
    Specs,
    TillerError,
    Update,
    preserve_rng,
    report_interval,
    seed_everything,
)
from tiller.core.ranks import from_every_rank, rank, wait_for_all, world_size
from tiller.core.wording import counted
from tiller.data.diagnosis import outside_space
from tiller.data.fitting import fit_to_specs
from tiller.data.loading import DataSource, as_dataset
from tiller.data.plant.agent_view import agent_view
from tiller.envs import with_options
from tiller.envs.making import EnvSource, env_name, require_fit, specs_from_env
from tiller.envs.task_adapter import adapted
from tiller.envs.video import require_recordable
from tiller.optim.discovery import find_instances
from tiller.optim.optimizers import average_before_steps
from tiller.tasks.features import agent_specs
from tiller.tasks.policy import with_task
from tiller.training.blueprint import agent_name, describe, read_specs
from tiller.training.checkpoints import Checkpoint
from tiller.training.defaults import default_updates, idle_settings
from tiller.training.files import write_whole
from tiller.training.hardware import default_threads, require_computable, resolve_device, use_threads
from tiller.training.held_out import USUAL_SHARE, HeldOut, split
from tiller.training.loop import Hook, Phase, run_phases
from tiller.training.options import Options
from tiller.training.parallel import part_ways, require_alike
from tiller.training.planning import plan_phases, require_budgets_fit, require_reward
from tiller.training.progress import Progress
from tiller.training.record import describe_inputs, require_same_task, write_record
from tiller.training.recorder import Callback, Recorder
from tiller.training.replaying import ReplayedUpdates
from tiller.training.reports import report
from tiller.training.run import Run, locked, require_unused
from tiller.training.snapshots import zip_sources
from tiller.training.stopping import deferred_signals
from tiller.training.trackers import Trackers, require_installed
from tiller.training.warm_start import WarmStart

_log = logging.getLogger("tiller")


@dataclasses.dataclass(kw_only=True)
class Job:
    """A new run and a resumed one are built alike, so that the second differs only in the state that it loads."""

    config: AgentConfig
    options: Options
    path: Path
    data: DataSource | None
    env: EnvSource | None
    encoder: EncoderFactory | None
    callbacks: Sequence[Callback]
    progress: bool
    address: str | None

    def start(self, defaults: Mapping[str, Any]) -> Run:
        """Begin in a new folder. `defaults` are the settings that the user did not choose."""
        sources = zip_sources(self.options.snapshot)
        with self._session():
            earlier = WarmStart(self.options.init) if self.options.init else None
            self._build(earlier.manifest if earlier else None)
            if earlier:
                earlier.load_into(self.learner, self.config)
            self._warn_of_what_does_nothing(defaults)
            require_unused(self.path)
            wait_for_all()  # Another rank's replay may be about to put files there.
            self._plan()
            self.cleanup.enter_context(locked(self.path))
            require_alike(self._record())
            if not rank():
                try:
                    (self.path / "metrics.jsonl").touch(exist_ok=False)  # Another run may have come and gone meanwhile.
                except OSError as error:
                    raise TillerError(f"Cannot start a run in {self.path}: {error}") from None
                write_whole(self.path / "source.zip", sources)
            return self._train(None)

    def carry_on(self, saved: Checkpoint | None) -> Run:
        """Go on from `saved`, or from the beginning if the run stopped before it had any checkpoint."""
        record = Run(self.path).config
        with self._session():
            self._build(record)
            if self.dataset and self.fingerprint != record["fingerprint"]:
                raise TillerError(
                    f"The logs in {self.dataset.source} have changed since this run began. Pass the original ones with"
                    " --data, or start a new run with --init."
                )
            if saved:
                self.learner.load_state_dict(saved.tensors("agent"))
            elif self.options.init:
                WarmStart(self.options.init).load_into(self.learner, self.config)
            self._plan()
            require_alike(self._record() | {"checkpoint": saved and saved.path.name})
            return self._train(saved)

    @contextlib.contextmanager
    def _session(self) -> Iterator[None]:
        self.device = resolve_device(self.options.device)
        self.world = None if self.env is None else with_options(self.env, self.options.env_options)
        require_installed(self.options.trackers)
        with preserve_rng(), contextlib.ExitStack() as self.cleanup:
            if self.options.video and self.world:
                require_recordable(self.world, self.options.video)
            if self.device.type == "cuda":
                self.cleanup.enter_context(torch.cuda.device(self.device))
            seed = from_every_rank(seed_everything(self.options.seed))[0 if self.options.seed is None else rank()]
            self.options = dataclasses.replace(self.options, seed=seed)
            yield

    def _build(self, earlier: Mapping[str, Any] | None) -> None:
        """An `earlier` run's specs win over the environment's, and those over what the data suggests."""
        options = self.options
        self.dataset = None if self.data is None else as_dataset(self.data, options.columns, options.task)
        self.fingerprint = self.dataset and self.dataset.fingerprint
        self.task = self.dataset.task if self.dataset else None
        require_same_task(self.task, earlier)
        specs = agent_specs(self.task) if self.task else self._agree_on_specs(read_specs(earlier) if earlier else None)
        for warning in self.dataset.warnings if self.dataset and self.task else ():
            _log.warning(warning)
        if self.dataset and not options.updates and not options.env_steps:
            updates = default_updates(self.config, self.dataset.steps, has_task=self.task is not None)
            options = dataclasses.replace(options, updates=updates)
        trained_on, held = split(self.dataset, options.held_out, has_env=self.world is not None)
        if held and options.held_out is None:  # Recorded, so that the split outlasts a change of environment.
            options = dataclasses.replace(options, held_out=USUAL_SHARE)
        self.options = dataclasses.replace(options, task=self.task.to_dict() if self.task else None)
        self.trained_on, self.held = (part and agent_view(part, self.dataset) for part in (trained_on, held))
        require_computable(specs, self.device)
        self.setup = Setup(
            specs=specs,
            updates=options.updates or 0,
            env_steps=options.env_steps or 0,
            statistics=agent_view(self.dataset).statistics if self.dataset else None,
            encoder=self.encoder,
        )
        seed_everything(options.seed)  # Again, in case making the environment drew anything.
        self.learner = self._new_agent()
        self.blueprint = describe(self.config, self.setup, self.task)
        name, pretrained = agent_name(type(self.config)), bool(options.init)
        require_budgets_fit(self.learner, name, self.setup, has_data=bool(self.dataset), pretrained=pretrained)
        if self.dataset and self.dataset.summary:
            require_reward(self.config, name, self.dataset.summary)
        if self.task and self.world is not None:
            with preserve_rng():
                require_fit(adapted(with_task(self.learner.policy, self.task), self.world).specs, self.world)

    def _agree_on_specs(self, specs: Specs | None) -> Specs:
        owner, declared = "the earlier run", None if self.world is None else specs_from_env(self.world)
        if self.world is not None and specs:
            require_fit(specs, self.world)
        elif self.world is not None:
            specs, owner = declared, env_name(self.world)
        if self.dataset:
            self.dataset = fit_to_specs(self.dataset, specs, owner) if specs else self.dataset
            specs = self.dataset.specs
            strays = outside_space(self.dataset, declared.observation) if declared else ()
            for warning in (*self.dataset.warnings, *strays):
                _log.warning(warning)
        assert specs is not None
        return specs

    def _new_agent(self) -> Agent:
        with torch.device(self.device):
            return self.config.build(self.setup)

    def _twin(self) -> Agent:
        """An agent to load the learner's state into, and try things on."""
        with preserve_rng():
            return self._on_kernel(self._new_agent())

    def _on_kernel(self, agent: Agent) -> Agent:
        for module in optim.find_modules(agent):
            nn.use_kernel(module, self.kernel)
        return agent

    def _warn_of_what_does_nothing(self, defaults: Mapping[str, Any]) -> None:
        options = dataclasses.replace(self.options, eval_every=None) if self.held else self.options
        for sentence in idle_settings(self.config, defaults, options, self.setup, evaluates=self._evaluates):
            _log.warning(sentence)
        # An agent may step its policy by hand, as TRPO does, so only parameters outside the policy are suspect.
        in_policy = {id(weight) for _, weight in optim.find_parameters(self.learner.policy)}
        held = {path for path, weight in optim.find_parameters(self.learner) if id(weight) not in in_policy}
        if uncovered := [path for path in optim.uncovered_parameters(self.learner) if path in held]:
            _log.warning(f"No optimiser trains these parameters: {', '.join(uncovered)}.")

    def _plan(self) -> None:
        threads = self.options.threads or default_threads(self.learner.sampling, self.setup.specs)
        self.options = dataclasses.replace(self.options, threads=threads)
        self.cleanup.enter_context(use_threads(threads))
        self.kernel = nn.choose_kernel(self.options.precision, self.device)
        self._on_kernel(self.learner)
        if world_size() > 1:
            for optimizer in find_instances(self.learner, torch.optim.Optimizer):
                average_before_steps(optimizer)
        part_ways()
        self.phases = plan_phases(
            self.learner,
            self.setup,
            self.trained_on,
            self.world,
            self.options,
            address=self.address,
            device=self.device,
            folder=self.path,
            cleanup=self.cleanup,
        )

    def _train(self, saved: Checkpoint | None) -> Run:
        options, record = self.options, self._record()
        machine = {"device": str(self.device), "kernel": str(self.kernel), "threads": options.threads}
        run, leads = write_record(self.path, record, saved.manifest["step"] if saved else 0, machine), not rank()
        trackers = Trackers(run) if leads else contextlib.nullcontext()
        with deferred_signals() as signals, Progress(self.progress and leads) as display, trackers as send:
            verb = f"Resuming at step {saved.manifest['step']:,}:" if saved else "Training"
            preset = f" with the preset {options.preset}" if options.preset not in (None, "none") else ""
            budget = f" for {counted(options.updates, 'update')}" if options.updates else ""
            among = f", ranks: {world_size()}" if world_size() > 1 else ""
            where = f"{self.path} ({self.device}, {self.kernel}, threads: {options.threads}{among})"
            display.say(f"{verb} {record['agent']}{preset}{budget} into {where}.")
            if self.dataset and self.dataset.summary:
                display.say(f"The task has {self.dataset.summary.choices}.")
            if self.held:
                display.say(f"Holding out {counted(self.held.episodes, 'episode')}. --held-out 0 trains on all.")
            recorder = Recorder(
                run=run,
                agent=self.learner,
                policy=with_task(self.learner.policy, self.task),
                phases=self.phases,
                options=options,
                blueprint=self.blueprint | {"masked": bool(self.dataset and self.dataset.action_masks is not None)},
                progress=display,
                callbacks=[*([send] if send and options.trackers else []), *self.callbacks] if leads else [],
                signals=signals,
                start=saved,
            )
            hooks = [*self._hooks(recorder), Hook(lambda phase: 1, display.show)]
            display.begin(self.phases)
            run_phases(self._learn(), self.phases, recorder.record, hooks, lambda: recorder.stopped)
            if leads:
                report(run)
            wait_for_all()  # No rank returns the run before it is written.
            if recorder.stopped:
                hint = f" Carry on with: tiller resume {self.path}" if signals else ""
                display.say(f"Stopped with a checkpoint at step {recorder.step:,}, since {recorder.stopped}.{hint}")
        return run

    def _learn(self) -> Callable[[Batch], Update]:
        if self.options.compile:
            return torch.compile(self.learner.update)
        if self.device.type == "cuda" and world_size() == 1:
            return ReplayedUpdates(self.learner, self._twin)
        return self.learner.update

    @property
    def _evaluates(self) -> bool:
        return self.world is not None and self.options.eval_episodes > 0

    def _hooks(self, recorder: Recorder) -> Iterator[Hook]:
        options = self.options
        yield Hook(_log_interval, recorder.log)
        if self.world is not None and self._evaluates:
            evaluate = functools.partial(recorder.evaluate, env=self.world)
            yield Hook(lambda phase: options.eval_every or -(-phase.budget // 5), evaluate)
        if self.held:
            measure = HeldOut(self.held, self.learner, self._twin(), self.device)
            yield Hook(lambda phase: options.eval_every or -(-phase.budget // 10), lambda _: recorder.add(measure()))
        yield Hook(lambda phase: options.checkpoint_every or -(-phase.budget // 10), recorder.ask_for_checkpoint)
        yield Hook(lambda phase: 1, recorder.close_step)

    def _record(self) -> dict[str, Any]:
        """What config.json holds."""
        inputs = describe_inputs(self.data, self.dataset, self.env, self.encoder)
        return dataclasses.asdict(self.options) | inputs | {"fingerprint": self.fingerprint} | self.blueprint


def _log_interval(phase: Phase) -> int:
    """A hundredth of the budget. Before the first such report, there is one at each power of two."""
    return min(report_interval(phase.budget), 1 << phase.done.bit_length())
