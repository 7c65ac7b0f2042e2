"""The phases that a run is made of."""

from collections.abc import Iterable

import torch

from tiller.core import Batch, to_torch
from tiller.core.mode import Mode
from tiller.data.samplers import Sampler


class Offline:
    """Updates from logs. It collects nothing."""

    unit = "updates"
    mode: Mode = "pretrain"

    def __init__(self, sampler: Sampler, budget: int, device: torch.device) -> None:
        self.sampler, self.budget, self.device, self.done = sampler, budget, device, 0

    def advance(self) -> Iterable[Batch]:
        self.done += 1
        return [on_device(self.sampler.sample(), self.device)]

    def report(self) -> dict[str, float]:
        return {}


def on_device(batch: Batch, device: torch.device) -> Batch:
    return batch if device.type == "cpu" else to_torch(batch, device)
