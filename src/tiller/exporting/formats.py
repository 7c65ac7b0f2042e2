"""ONNX and torch.export files: how each is written, and how it is run to be checked."""

import contextlib
import importlib
import importlib.util
import io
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

LOWEST_OPSET, USUAL_OPSET = 13, 18
"""The usual one is the oldest that torch's exporter writes. Older ones are converted from it."""
Runner: TypeAlias = Callable[[Mapping[str, Tensor]], list[Any]]
"""Runs a written file on its inputs by name. Labels that are text come back as their indices."""


def write_pt2(graph: StepGraph, path: Path) -> Runner:
    program, content = _trace(graph), io.BytesIO()
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds paths on this machine.
    # In memory, since torch aborts the process if its own write to a file fails.
    torch.export.save(program, content, extra_files={"tiller": json.dumps(graph.metadata())})
    path.write_bytes(content.getbuffer())
    with _quietly():
        module = torch.export.load(path).module()
    return lambda inputs: [output.numpy() for output in module(*inputs.values())]


def write_onnx(graph: StepGraph, path: Path, opset: int = USUAL_OPSET) -> Runner:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise TillerError(f"ONNX, unlike .pt2, needs an extra. {how_to_install('onnx')}")
    onnx, runtime = map(importlib.import_module, ("onnx", "onnxruntime"))
    if opset not in range(LOWEST_OPSET, (highest := onnx.defs.onnx_opset_version()) + 1):
        raise TillerError(f"--opset must be from {LOWEST_OPSET} to {highest}, got {opset}.")
    outputs = ["action_index", *graph.outputs[1:]] if graph.has_text_labels else graph.outputs
    with _quietly():
        program = torch.onnx.export(
            _trace(graph),
            input_names=[*graph.example],
            output_names=outputs,
            opset_version=max(opset, USUAL_OPSET),
            verbose=False,
        )
    model, labels = program.model_proto, list(map(str, graph.labels))  # type: ignore[union-attr]
    if opset < USUAL_OPSET:
        importlib.import_module("tiller.exporting.older_opsets").lower_opset(model, opset)
    if any(each.version != opset for each in model.opset_import if not each.domain):
        raise TillerError(f"Torch cannot write this policy with --opset {opset}. Choose a lower one.")
    model.ir_version = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    if graph.has_text_labels:  # Torch has no tensors of text, so this last look-up is added to the finished graph.
        table = onnx.helper.make_tensor("labels", onnx.TensorProto.STRING, [len(labels)], labels)
        model.graph.initializer.append(table)
        model.graph.node.append(onnx.helper.make_node("Gather", ["labels", "action_index"], ["action"]))
        model.graph.output[0].name, model.graph.output[0].type.tensor_type.elem_type = "action", table.data_type
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    whole = model.graph
    for part in (whole, *whole.node, *whole.input, *whole.output, *whole.value_info, *whole.initializer):
        part.ClearField("metadata_props")  # These need IR version 10, and hold paths on this machine.
    onnx.helper.set_model_props(model, {"tiller": json.dumps(graph.metadata())})
    path.write_bytes(model.SerializeToString())
    runtime.disable_telemetry_events()
    try:
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no base class.
        raise TillerError(f"onnxruntime cannot run this policy with --opset {opset}: {str(error)[:500]}") from error

    def run(inputs: Mapping[str, Tensor]) -> list[Any]:
        action, *state = session.run(graph.outputs, {name: tensor.numpy() for name, tensor in inputs.items()})
        return [np.array(list(map(labels.index, action))) if graph.has_text_labels else action, *state]

    return run


WRITERS: dict[str, Callable[..., Runner]] = {".onnx": write_onnx, ".pt2": write_pt2}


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
    levels = {logger: logger.level for logger in map(logging.getLogger, ("torch.onnx", "onnx_ir"))}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
