"""What a run writes as it goes: metrics, evaluations and checkpoints."""

import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from tiller.core import Agent, NonFiniteError, check_finite
from tiller.envs import play_episodes
from tiller.envs.making import EnvSource
from tiller.training.checkpoints import save_checkpoint
from tiller.training.loop import Phase
from tiller.training.progress import Progress
from tiller.training.run import Run

# Far from the seeds that people pass to `eval`, so that a final score is on episodes the run has never shown.
_EVALUATION_SEED = 1_000_000


class Recorder:
    def __init__(
        self, run: Run, agent: Agent, phases: Sequence[Phase], blueprint: Mapping[str, Any], progress: Progress
    ) -> None:
        self.run, self.agent, self.phases, self.blueprint, self.progress = run, agent, phases, blueprint, progress
        self.updates, self.started = 0, time.monotonic()
        self.sums: dict[str, Tensor] = {}
        self.counts: Counter[str] = Counter()

    @property
    def step(self) -> int:
        """How much of all the phases' budgets is spent."""
        return sum(phase.done for phase in self.phases)

    def record(self, metrics: dict[str, Tensor]) -> None:
        """Add up one update's metrics without reading them. A NaN stays in its sum until `log` finds it."""
        self.updates += 1
        for name, value in metrics.items():
            self.sums[name] = self.sums.get(name, 0) + value.detach()
            self.counts[name] += 1

    def log(self, phase: Phase) -> None:
        self._require_finite(self.sums)
        self._write({name: float(total) / self.counts[name] for name, total in self.sums.items()} | phase.report())
        self.sums.clear()
        self.counts.clear()

    def evaluate(self, phase: Phase, env: EnvSource, episodes: int) -> None:
        self._require_finite(self.sums | self._policy_tensors())
        returns = play_episodes(self.agent.policy, env, episodes, _EVALUATION_SEED)
        self._write({"mean_return": float(np.mean(returns)), "std_return": float(np.std(returns))})
        self.progress.say(f"Mean return {np.mean(returns):,.1f} after {phase.done:,} {phase.unit}.")

    def checkpoint(self, phase: Phase) -> None:
        parts = {"policy": self._policy_tensors(), "agent": self.agent.state_dict()}
        self._require_finite(self.sums | parts)
        finished = all(each.done == each.budget for each in self.phases)
        manifest = {**self._counters(), "finished": finished, **self.blueprint}
        save_checkpoint(self.run.path / "checkpoints", self.step, manifest, parts)

    def _counters(self) -> dict[str, int]:
        env_steps = sum(phase.done for phase in self.phases if phase.unit == "steps")
        return {"step": self.step, "updates": self.updates, "env_steps": env_steps}

    def _policy_tensors(self) -> dict[str, Tensor]:
        return cast(nn.Module, self.agent.policy).state_dict()

    def _write(self, values: Mapping[str, float]) -> None:
        row = {**self._counters(), "seconds": round(time.monotonic() - self.started, 3)}
        with (self.run.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({**values, **row}) + "\n")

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
