"""Ways to run an agent's update faster than by calling it."""

from collections.abc import Callable

import torch

from tiller.core import Agent, Batch, Update, world_size
from tiller.engine.captured_update import CapturedUpdate
from tiller.engine.cuda_graphs import CudaGraphs


def make_update(
    agent: Agent, spare_agent: Callable[[], Agent], device: torch.device, *, compile: bool = False
) -> Callable[[Batch], Update]:
    """A function that does what `agent.update` does. `spare_agent` builds an agent to check a recording against."""
    if compile:
        return torch.compile(agent.update)
    if device.type == "cuda" and world_size() == 1:
        graphs = CudaGraphs(device)
        return CapturedUpdate(agent, spare_agent, graphs.capture, graphs.warming_up)
    return agent.update
