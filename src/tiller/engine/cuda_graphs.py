"""A recording as a CUDA graph."""

import torch

from tiller.core import preserve_rng
from tiller.engine.interpreter import interpret
from tiller.engine.recording import Recording


class CudaGraph:
    """Captured on a side stream of `device`. Torch's own belongs to the first GPU that a process uses."""

    def __init__(self, recording: Recording, device: torch.device) -> None:
        for call in recording.calls:
            external = (recording.external.get(view.buffer) for view in call.writes)
            on_host = call.keywords.get("device", device).type != device.type
            if on_host or any(each is not None and each.device.type != device.type for each in external):
                raise NotImplementedError(f"It runs {call.function} on the CPU, which a graph would leave out.")
        side, usual = torch.cuda.Stream(device), torch.cuda.current_stream(device)
        # What libraries set up on first use must not be tied to the default stream, nor be captured.
        written = {view.buffer for call in recording.calls for view in call.writes}
        copies = {key: each.clone() if key in written else each for key, each in recording.external.items()}
        side.wait_stream(usual)
        with preserve_rng(), torch.cuda.stream(side):
            interpret(recording, copies)
        usual.wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with preserve_rng(), torch.cuda.graph(self._graph, stream=side):
            self.outputs = interpret(recording, recording.external)

    def run(self) -> None:
        self._graph.replay()
