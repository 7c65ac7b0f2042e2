"""The agent's own metrics, measured on the held-out episodes."""

from collections import defaultdict

import numpy as np
import torch

from tiller.core import Agent, execution_mode, preserve_rng, seed_everything, to_torch
from tiller.data.sampling.offline import Sampler

_BATCHES = 4


class ValidationLoss:
    """Measures by updating a spare agent from the agent's state, on the same few batches each time."""

    def __init__(self, sampler: Sampler, agent: Agent, spare: Agent, device: torch.device) -> None:
        self._agent, self._spare = agent, spare
        self._batches = [to_torch(sampler.sample(), device) for _ in range(_BATCHES)]

    def __call__(self) -> dict[str, float]:
        found, state = defaultdict(list), self._agent.state_dict()
        with preserve_rng(), execution_mode("pretrain"):
            seed_everything(0)
            for batch in self._batches:
                self._spare.load_state_dict(state)
                for name, value in self._spare.update(batch).metrics.items():
                    found[f"held_out_{name}"].append(float(value.detach()))
        return {name: float(np.mean(values)) for name, values in found.items()}
