"""The phases that a run is made of. Each paces collection against updates in its own way."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np
import torch

from tiller.core import Batch, Policy, Replay, Rollouts, Update, current_mode
from tiller.core.distributed import collectives
from tiller.core.runtime.mode import Mode
from tiller.core.tensors import send
from tiller.core.trees import map_tree
from tiller.data import ReplaySampler
from tiller.data.sampling.offline import Sampler
from tiller.envs import Collector
from tiller.envs.collector import CollectedSteps
from tiller.training.distributed.ray_collectors import RemoteCollectors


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


class _Online:
    """Its budget counts the steps of every rank together."""

    unit = "steps"
    mode: Mode = "replay"

    def __init__(self, collector: Collector | RemoteCollectors, budget: int, device: torch.device) -> None:
        self.collector, self.budget, self.device, self.done = collector, budget, device, 0

    @property
    def masked(self) -> bool:
        return self.collector.masked

    def report(self) -> dict[str, float]:
        returns, self.collector.finished_returns = self.collector.finished_returns, []
        returns = [each for of_rank in collectives.all_gather_object(returns) for each in of_rank]
        return {"collected_return": float(np.mean(returns))} if returns else {}

    @property
    def _own_steps_left(self) -> int:
        return (self.budget - self.done) // collectives.world_size()

    def _collect(self, most: int, stand_in: Policy | None = None) -> CollectedSteps:
        left, num_envs = self._own_steps_left, self.collector.num_envs
        collected = self.collector.collect(min(most, -(-left // num_envs)), left, stand_in)
        self.done += min(most * num_envs, left) * collectives.world_size()
        return collected


class OffPolicy(_Online):
    """Collects a step, then replays as many batches as `replay` says are due.

    Through the warm-up it acts with `first_policy`, if there is one.
    """

    def __init__(
        self,
        collector: Collector | RemoteCollectors,
        sampler: ReplaySampler,
        replay: Replay,
        budget: int,
        device: torch.device,
        first_policy: Policy | None = None,
    ) -> None:
        super().__init__(collector, budget, device)
        self.sampler, self.replay, self.first_policy, self.updates = sampler, replay, first_policy, 0

    def advance(self) -> Iterator[Batch]:
        replay = self.replay
        stand_in = self.first_policy if self.done < replay.warmup_steps else None
        collected = self._collect(self.collector.stride, stand_in)
        if collected.cut is not None:
            self.sampler.truncate(collected.cut)
        for experience in collected.steps:
            self.sampler.add(experience)

        earning = max(self.done - replay.warmup_steps, 0)
        earning -= earning % replay.update_every if self.done < self.budget else 0
        earned = math.floor(earning * replay.updates_per_step + 1e-9)
        if (due := earned - self.updates) and not collectives.all_reduce_max(not self.sampler.ready):
            self.updates = earned
            self.sampler.importance = replay.importance + (1 - replay.importance) * self.done / self.budget
            for _ in range(due):
                yield _on_device(self.sampler.sample(), self.device)

    def feed_back(self, update: Update) -> None:
        if update.errors is not None:
            self.sampler.prioritise(update.errors)

    def state_dict(self) -> dict[str, Any]:
        parts = {"collector": self.collector.state_dict(), "sampler": self.sampler.state_dict()}
        return {"done": self.done, "updates": self.updates, "warmup_steps": self.replay.warmup_steps, **parts}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done, self.updates = state["done"], state["updates"]
        if self.updates:  # A short budget may have cut the warm-up, and a longer one must not bring it back.
            self.replay = dataclasses.replace(self.replay, warmup_steps=state["warmup_steps"])
        self.sampler.load_state_dict(state["sampler"])
        self.sampler.truncate(self.collector.load_state_dict(state["collector"], self._own_steps_left))


class OnPolicy(_Online):
    """Collects `length` steps from every environment, then hands them over as one batch."""

    def __init__(self, collector: Collector | RemoteCollectors, length: int, budget: int, device: torch.device) -> None:
        super().__init__(collector, budget, device)
        self.length = length

    def advance(self) -> Iterable[Batch]:
        steps, state, _ = self._collect(self.length)

        def stacked(name: str) -> torch.Tensor:
            columns = [getattr(step, name) for step in steps]
            if isinstance(columns[-1], np.ndarray):  # Before an environment's first mask, everything was legal.
                columns = [np.ones_like(columns[-1]) if column is None else column for column in columns]
            return map_tree(_along_time, *columns)

        same_names = ("observation", "action", "next_observation", "terminated", "truncated", "extras", "action_mask")
        fields = {name: stacked(name) for name in same_names}
        rollouts = Rollouts(**fields, reward=stacked("reward").float(), mask=stacked("valid"), state=state)
        return [_on_device(rollouts, self.device)]

    def feed_back(self, update: Update) -> None:
        """A rollout is used once."""

    def state_dict(self) -> dict[str, Any]:
        return {"done": self.done, "collector": self.collector.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.done = state["done"]
        self.collector.load_state_dict(state["collector"], self._own_steps_left)


def _along_time(*parts: Any) -> torch.Tensor:
    return torch.stack(parts, 1) if isinstance(parts[0], torch.Tensor) else torch.from_numpy(np.stack(parts, 1))


def prepare_to_act(policy: Policy) -> None:
    _set_training(policy, False)


def prepare_to_learn(policy: Policy) -> None:
    if current_mode() == _Online.mode:
        _set_training(policy, True)


def _set_training(policy: Policy, training: bool) -> None:
    if (module := cast(torch.nn.Module, policy)).training != training:
        module.train(training)


def _on_device(batch: Batch, device: torch.device) -> Batch:
    if device.type == "cpu":
        return batch
    return map_tree(lambda leaf: send(leaf, device), batch)
