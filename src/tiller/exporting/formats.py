"""ONNX and torch.export files: how each is written, and how it is run to be checked."""

import contextlib
import importlib
import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tiller.core import TillerError
from tiller.core.messages import how_to_install
from tiller.exporting.graph import StepGraph

Runner: TypeAlias = Callable[[Mapping[str, Tensor]], list[Any]]
"""Runs a written file on its inputs by name. Labels that are text come back as their indices."""


def write_pt2(graph: StepGraph, path: Path) -> Runner:
    torch.export.save(_trace(graph), path, extra_files={"tiller": json.dumps(graph.metadata())})
    with _quietly():
        module = torch.export.load(path).module()
    return lambda inputs: [output.numpy() for output in module(*inputs.values())]


def write_onnx(graph: StepGraph, path: Path) -> Runner:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise TillerError(f"ONNX, unlike .pt2, needs an extra. {how_to_install('onnx')}")
    onnx, runtime = map(importlib.import_module, ("onnx", "onnxruntime"))
    outputs = ["action_index", *graph.outputs[1:]] if graph.has_text_labels else graph.outputs
    with _quietly():
        program = torch.onnx.export(_trace(graph), input_names=[*graph.example], output_names=outputs, verbose=False)
    model, labels = program.model_proto, list(map(str, graph.labels))  # type: ignore[union-attr]
    if graph.has_text_labels:  # Torch has no tensors of text, so this last look-up is added to the finished graph.
        table = onnx.helper.make_tensor("labels", onnx.TensorProto.STRING, [len(labels)], labels)
        model.graph.initializer.append(table)
        model.graph.node.append(onnx.helper.make_node("Gather", ["labels", "action_index"], ["action"]))
        model.graph.output[0].name, model.graph.output[0].type.tensor_type.elem_type = "action", table.data_type
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in model.graph.node:  # These hold stack traces, with paths on this machine.
        node.ClearField("metadata_props")
    onnx.helper.set_model_props(model, {"tiller": json.dumps(graph.metadata())})
    path.write_bytes(model.SerializeToString())
    runtime.disable_telemetry_events()
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(inputs: Mapping[str, Tensor]) -> list[Any]:
        action, *state = session.run(graph.outputs, {name: tensor.numpy() for name, tensor in inputs.items()})
        return [np.array(list(map(labels.index, action))) if graph.has_text_labels else action, *state]

    return run


WRITERS = {".onnx": write_onnx, ".pt2": write_pt2}


def _trace(graph: StepGraph) -> torch.export.ExportedProgram:
    # Two rows, since the tracer takes a size of one to be fixed.
    inputs, batch = tuple(torch.cat([row, row]) for row in graph.example.values()), torch.export.Dim("batch")
    try:
        with _quietly():
            return torch.export.export(graph, inputs, dynamic_shapes=(tuple({0: batch} for _ in inputs),))
    except Exception as error:
        raise TillerError(
            "This policy cannot be traced. Its `act` must not branch on a tensor's value, or fix the batch size with"
            f" len(). Torch says: {str(error)[:500]}"
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch's exporters warn of their own internals, and the file is checked anyway."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
