"""The calls that CUDA needs around a recording."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from tiller.core import Update


class CudaGraphs:
    """Warms up and records on one side stream of `device`. Torch's own belongs to the first GPU that a process uses."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """What libraries and autograd set up on first use must not be tied to the default stream."""
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def capture(self, function: Callable[[], Update]) -> tuple[Callable[[], object], Update]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self._stream):
            outputs = function()
        return graph.replay, outputs
