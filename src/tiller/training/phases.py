"""The phases that a run is made of. Each paces collection against updates in its own way."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch

from tiller.core import Batch, Experience, Policy, Replay, Rollouts, Update, to_torch
from tiller.core.mode import Mode
from tiller.core.trees import map_tree
from tiller.data import ReplaySampler
from tiller.data.samplers import Sampler
from tiller.envs import Collector


class Offline:
    """Updates from logs. It collects nothing."""

    unit = "updates"
    mode: Mode = "pretrain"
    masked = False

    def __init__(self, sampler: Sampler, budget: int, device: torch.device) -> None:
        self.sampler, self.budget, self.device, self.done = sampler, budget, device, 0

    def advance(self) -> Iterable[Batch]:
        self.done += 1
        return [_on_device(self.sampler.sample(), self.device)]

    def feed_back(self, update: Update) -> None:
        """Logs are drawn evenly, whatever came of the last batch."""

    def report(self) -> dict[str, float]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]


class OffPolicy:
    """Collects a step, then replays as many batches as `replay` says are due.

    Through the warm-up it acts with `first_policy`, if there is one.
    """

    unit = "steps"
    mode: Mode = "replay"

    def __init__(
        self,
        collector: Collector,
        sampler: ReplaySampler,
        replay: Replay,
        budget: int,
        device: torch.device,
        first_policy: Policy | None = None,
    ) -> None:
        self.collector, self.sampler, self.replay, self.budget, self.device = collector, sampler, replay, budget, device
        self.first_policy, self.done, self.updates = first_policy, 0, 0

    def advance(self) -> Iterator[Batch]:
        replay = self.replay
        _set_training(self.collector.policy, False)
        stand_in = self.first_policy if self.done < replay.warmup_steps else None
        experience = self.collector.step(limit=self.budget - self.done, stand_in=stand_in)
        self.sampler.add(experience)
        self.done += int(experience.valid.sum())

        earning = max(self.done - replay.warmup_steps, 0)
        earning -= earning % replay.update_every if self.done < self.budget else 0
        earned = math.floor(earning * replay.updates_per_step + 1e-9)
        if (due := earned - self.updates) and self.sampler.ready:
            self.updates = earned
            _set_training(self.collector.policy, True)
            self.sampler.importance = replay.importance + (1 - replay.importance) * self.done / self.budget
            for _ in range(due):
                yield _on_device(self.sampler.sample(), self.device)

    def feed_back(self, update: Update) -> None:
        if update.errors is not None:
            self.sampler.prioritise(update.errors)

    @property
    def masked(self) -> bool:
        return self.collector.masked

    def report(self) -> dict[str, float]:
        return _episode_report(self.collector)

    def state_dict(self) -> dict[str, Any]:
        parts = {"collector": self.collector.state_dict(), "sampler": self.sampler.state_dict()}
        return {"done": self.done, "updates": self.updates, **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done, self.updates = state["done"], state["updates"]
        self.sampler.load_state_dict(state["sampler"])
        self.sampler.truncate(self.collector.load_state_dict(state["collector"], self.budget - self.done))


class OnPolicy:
    """Collects `length` steps from every environment, then hands them over as one batch."""

    unit = "steps"
    mode: Mode = "replay"

    def __init__(self, collector: Collector, length: int, budget: int, device: torch.device) -> None:
        self.collector, self.length, self.budget, self.device, self.done = collector, length, budget, device, 0

    def advance(self) -> Iterable[Batch]:
        _set_training(self.collector.policy, False)
        state = self.collector.state
        steps: list[Experience] = []
        while len(steps) < self.length and self.done < self.budget:
            steps.append(self.collector.step(limit=self.budget - self.done))
            self.done += int(steps[-1].valid.sum())
        _set_training(self.collector.policy, True)

        def stacked(name: str) -> torch.Tensor:
            columns = [getattr(step, name) for step in steps]
            if isinstance(columns[-1], np.ndarray):  # Before an environment's first mask, everything was legal.
                columns = [np.ones_like(columns[-1]) if column is None else column for column in columns]
            return map_tree(lambda *parts: torch.stack(list(map(torch.as_tensor, parts)), 1), *columns)

        same_names = ("observation", "action", "next_observation", "terminated", "truncated", "extras", "action_mask")
        fields = {name: stacked(name) for name in same_names}
        rollouts = Rollouts(**fields, reward=stacked("reward").float(), mask=stacked("valid"), state=state)
        return [_on_device(rollouts, self.device)]

    def feed_back(self, update: Update) -> None:
        """A rollout is used once."""

    @property
    def masked(self) -> bool:
        return self.collector.masked

    def report(self) -> dict[str, float]:
        return _episode_report(self.collector)

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "collector": self.collector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.collector.load_state_dict(state["collector"], self.budget - self.done)


def _episode_report(collector: Collector) -> dict[str, float]:
    returns, collector.finished_returns = collector.finished_returns, []
    return {"collected_return": float(np.mean(returns))} if returns else {}


def _set_training(policy: Policy, training: bool) -> None:
    if (module := cast(torch.nn.Module, policy)).training != training:
        module.train(training)


def _on_device(batch: Batch, device: torch.device) -> Batch:
    return batch if device.type == "cpu" else to_torch(batch, device)
