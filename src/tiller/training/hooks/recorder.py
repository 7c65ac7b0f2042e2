"""What a run writes as it goes: metrics, evaluations and checkpoints."""

import dataclasses
import json
import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from tiller.core import Agent, NonFiniteError, Policy, check_finite, preserve_rng, rng_state, set_rng_state
from tiller.core.atomic import write_atomic
from tiller.core.distributed import collectives
from tiller.core.messages import counted
from tiller.engine import Engine
from tiller.envs.episodes import Scores, score_episodes, success_rate
from tiller.envs.making import EnvSource
from tiller.envs.video import record_video
from tiller.runs.checkpoints import Checkpoint, CheckpointWriter
from tiller.runs.options import TrainOptions
from tiller.runs.run import Run
from tiller.runs.serialization import pack, unpack
from tiller.training.distributed.data_parallel import load_own_rows, pooled_rows, require_same_weights, reseed_per_rank
from tiller.training.hooks.callbacks import Callback, Event
from tiller.training.hooks.early_stopping import BestScore
from tiller.training.hooks.progress import Progress
from tiller.training.loop import Phase
from tiller.training.phases import OffPolicy

# Far from the seeds that people pass to `eval`, so that a final score is on episodes the run has never shown.
_EVALUATION_SEED = 1_000_000
_FOR_GOOD = 2  # Outranks an interruption, which is 1.


@dataclasses.dataclass(kw_only=True)
class Recorder:
    """Hooks add to the step's row or ask for a checkpoint. `close_step` then writes each, once."""

    run: Run
    agent: Agent
    engine: Engine
    policy: Policy
    """The one to evaluate: the agent's, inside its task if there is one."""
    phases: Sequence[Phase]
    options: TrainOptions
    manifest: Mapping[str, Any]
    progress: Progress
    callbacks: Sequence[Callback]
    signals: Sequence[int]
    start: Checkpoint | None

    def __post_init__(self) -> None:
        self.updates, self.started, self.best_score = 0, time.monotonic(), BestScore()
        self.sums: dict[str, Tensor | float] = {}
        self.counts: Counter[str] = Counter()
        self.stopped: str | None = None
        """Why the run is ending early."""
        self._row: dict[str, float] = {}
        self._checkpoint_due = False
        self._replay = next((phase.sampler for phase in self.phases if isinstance(phase, OffPolicy)), None)
        if self.start:
            self._restore(self.start)
        if collectives.rank():
            return
        self._writer = CheckpointWriter(self.run.path / "checkpoints", self.options.keep_checkpoints, self.start)
        kept = [row for row in self.run.metrics if row["step"] <= self.step]  # Later steps are about to happen again.
        write_atomic(self.run.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in kept).encode())

    @property
    def step(self) -> int:
        """How much of all the phases' budgets is spent."""
        return sum(phase.done for phase in self.phases)

    def record(self, metrics: dict[str, Tensor]) -> None:
        """Add up one update's metrics without waiting for a GPU. A NaN stays in its sum until `log` finds it."""
        self.updates += 1
        for name, value in metrics.items():
            self.sums[name] = self.sums.get(name, 0) + (value.item() if value.is_cpu else value.detach())
            self.counts[name] += 1

    def log(self, phase: Phase) -> None:
        self.add({name: float(total) / self.counts[name] for name, total in self.sums.items()})
        self._row |= phase.report() | self._counters()
        self.sums.clear()
        self.counts.clear()

    def add(self, values: dict[str, float]) -> None:
        """Put the mean of the ranks' `values` in this step's row."""
        everyones = collectives.all_gather_object(values)
        means = {name: float(np.mean([each[name] for each in everyones if name in each])) for name in values}
        self._require_finite({name: torch.tensor(mean, dtype=torch.float64) for name, mean in means.items()})
        self._row |= means

    def evaluate(self, phase: Phase, env: EnvSource) -> None:
        options, policy = self.options, self.policy
        self._require_finite(self.sums | self._policy_tensors())
        own = np.array_split(np.arange(options.eval_episodes), collectives.world_size())[collectives.rank()]
        played = (
            score_episodes(policy, env, len(own), _EVALUATION_SEED + int(own[0])) if len(own) else Scores([], {}, [])
        )
        all_returns, all_successes = zip(
            *collectives.all_gather_object((played.returns, played.successes)), strict=True
        )
        returns, rate = np.concatenate(all_returns), success_rate([flag for own in all_successes for flag in own])
        if options.video and not collectives.rank():
            record_video(policy, env, self.run.path / "videos" / f"{self.step:09d}.{options.video}", _EVALUATION_SEED)
        mean = float(np.mean(returns))
        self._row |= {"mean_return": mean, "std_return": float(np.std(returns))}
        self._row |= {} if rate is None else {"success_rate": rate}
        self.progress.say(f"Mean return {mean:,.1f} after {phase.done:,} {phase.unit}.")
        self._checkpoint_due |= self.best_score.enter(self.step, mean)
        if options.stop_return is not None and mean >= options.stop_return:
            self.stopped = f"the mean return reached {options.stop_return:g}"
        elif options.patience and self.best_score.since >= options.patience:
            self.stopped = f"{counted(options.patience, 'evaluation')} in a row set no new best"

    def ask_for_checkpoint(self, phase: Phase) -> None:
        self._checkpoint_due = True

    def close_step(self, phase: Phase) -> None:
        if collectives.rank():
            self._row = {}
        elif self._row:
            row = self._counters() | {"seconds": round(time.monotonic() - self.started, 3)}
            row, self._row = row | self._row | row, {}
            with self._writer.saving(), (self.run.path / "metrics.jsonl").open("a") as file:
                file.write(json.dumps(row) + "\n")
            if self.callbacks:
                with preserve_rng(), self.engine.allowing_changes():
                    answers = [call(Event(run=self.run, agent=self.agent, metrics=row)) for call in self.callbacks]
                if any(answers):
                    self.stopped = "a callback asked for it"
        ending = collectives.all_reduce_max(_FOR_GOOD if self.stopped else bool(self.signals))
        finished = ending == _FOR_GOOD or all(each.done == each.budget for each in self.phases)
        if ending:
            self.stopped = self.stopped or "it was interrupted"
        if self._checkpoint_due or self.stopped:
            self._checkpoint(finished)

    def _checkpoint(self, finished: bool) -> None:
        self._checkpoint_due = False
        files = {"policy": self._policy_tensors(), "agent": self.agent.state_dict()}
        self._require_finite(self.sums | files)
        require_same_weights(files["policy"])
        own = {
            "sums": {name: torch.tensor(float(total), dtype=torch.float64) for name, total in self.sums.items()},
            "counts": self.counts,
            "phases": {phase.unit: phase.state_dict() for phase in self.phases if phase.done},
            "generators": rng_state(),
        }
        state = {
            "updates": self.updates,
            "seconds": time.monotonic() - self.started,
            "standings": dataclasses.asdict(self.best_score),
            "engine_gave_up": self.engine.has_given_up,
            "ranks": collectives.all_gather_object(own),
        }
        manifest = {**self._counters(), "finished": finished, "best": self.best_score.best, **self.manifest}
        manifest["masked"] |= bool(collectives.all_reduce_max(any(phase.masked for phase in self.phases)))
        manifest["ranks"] = collectives.world_size()
        rows = pooled_rows(self._replay) if self._replay else ()
        oldest_held = (
            np.concatenate(collectives.all_gather_object(self._replay.ring.oldest_held)) if self._replay else None
        )
        if collectives.rank():
            for _ in rows:  # Each part goes to the first rank as it is drawn.
                pass
            return
        with self._writer.saving(), (self.run.path / "metrics.jsonl").open("a") as file:
            os.fsync(file.fileno())
        self._writer.save(manifest, files | {"loop": pack(state)}, rows, oldest_held)

    def _restore(self, checkpoint: Checkpoint) -> None:
        state = unpack(checkpoint.tensors("loop"))
        self.updates, self.started = state["updates"], time.monotonic() - state["seconds"]
        self.best_score = BestScore(**state["standings"])
        if state.get("engine_gave_up"):
            self.engine.give_up()
        same_ranks = len(state["ranks"]) == collectives.world_size()
        own = state["ranks"][collectives.rank() if same_ranks else 0]
        self.sums, self.counts = {name: float(total) for name, total in own["sums"].items()}, Counter(own["counts"])
        for rows in checkpoint.replay_parts() if checkpoint.manifest["env_steps"] else ():
            assert self._replay is not None
            load_own_rows(self._replay, rows)
        for phase in self.phases:
            if phase.unit in own["phases"]:
                phase.load_state_dict(own["phases"][phase.unit])
        set_rng_state(own["generators"])  # Last, since an environment may draw from them as it is rebuilt.
        if not same_ranks:
            reseed_per_rank()

    def _counters(self) -> dict[str, float]:
        env_steps = sum(phase.done for phase in self.phases if phase.unit == "steps")
        return {"step": self.step, "updates": self.updates, "env_steps": env_steps}

    def _policy_tensors(self) -> dict[str, Tensor]:
        return cast(nn.Module, self.agent.policy).state_dict()

    def _require_finite(self, tensors: Mapping[str, Any]) -> None:
        try:
            check_finite(dict(tensors))
        except NonFiniteError as error:
            kept = self.run.checkpoints
            found = str(error) if len(str(error)) < 200 else f"{str(error)[:200]}..."
            raise NonFiniteError(
                f"Training stopped by update {self.updates:,}. {found} "
                + (f"The last good checkpoint is {kept[-1]}." if kept else "No checkpoint had been saved.")
                + " Try a lower learning rate, and look for extreme values in the data."
            ) from None
