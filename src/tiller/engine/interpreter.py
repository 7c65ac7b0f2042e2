"""Runs a recording's operators in torch, with none of the Python that first called them."""

from collections.abc import Mapping

from torch import Tensor

from tiller.engine.recording import Recording, flattened


def interpret(recording: Recording, external: Mapping[int, Tensor]) -> list[Tensor]:
    """The outputs of `recording`, run on these `external` buffers."""
    storages = {buffer: tensor.untyped_storage() for buffer, tensor in external.items()}
    last_use = {view.buffer: at for at, call in enumerate(recording.calls) for view in (*call.reads, *call.writes)}
    last_use |= {view.buffer: -1 for view in recording.outputs}
    for at, call in enumerate(recording.calls):
        arguments, keywords = call.bind(lambda view: view.on(storages[view.buffer]))
        for view, result in zip(call.results, flattened(call.function(*arguments, **keywords)), strict=True):
            if view:
                storages[view.buffer] = result.untyped_storage()
        for view in (*call.reads, *call.writes):
            if last_use[view.buffer] == at:
                storages.pop(view.buffer, None)
    return [view.on(storages[view.buffer]) for view in recording.outputs]
