"""Rewrites an ONNX model of operator set 18 for an older one. ONNX's own converter refuses most policies."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tiller.core import TillerError


def lower_opset(model: onnx.ModelProto, opset: int) -> None:
    """Most operators only gained types since set 13. The few that changed their form are put back."""
    graph = model.graph
    constants = {each.name: each for each in graph.initializer}
    nodes = [older for node in graph.node for older in _older(node, opset, graph, constants)]
    used = {name for node in nodes for name in node.input} | {each.name for each in graph.output}
    for field, kept in (("node", nodes), ("initializer", [each for each in graph.initializer if each.name in used])):
        graph.ClearField(field)
        getattr(graph, field).extend(kept)
    for each in model.opset_import:
        each.version = each.version if each.domain else opset
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        cause = str(error).splitlines()[0][:200]
        raise TillerError(f"This policy cannot be written with --opset {opset}. Choose a higher one. {cause}") from None


def _older(node: onnx.NodeProto, opset: int, graph: onnx.GraphProto, constants: Any) -> Iterator[onnx.NodeProto]:
    kind, inputs, outputs = node.op_type, list(node.input), list(node.output)
    options = {each.name: each for each in node.attribute}

    def constant(label: str, values: Any) -> str:
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name := f"{outputs[0]}_{label}"))
        return name

    if kind.startswith("Reduce") and kind != "ReduceSum":
        options.pop("noop_with_empty_axes", None)
        if len(inputs) > 1 and inputs[1] in constants:
            options["axes"] = helper.make_attribute("axes", numpy_helper.to_array(constants[inputs.pop()]).tolist())
    elif kind == "Split":
        options.pop("num_outputs", None)  # Equal parts are what it did before.
    elif kind == "Reshape" and opset < 14:
        options.pop("allowzero", None)
    elif kind in ("ScatterND", "ScatterElements") and "reduction" in options and options["reduction"].s == b"none":
        del options["reduction"]
    elif kind == "Shape" and opset < 15 and options:
        ends = {"start": 0, "end": 2**31} | {name: each.i for name, each in options.items()}
        yield helper.make_node("Shape", inputs, [whole := f"{outputs[0]}_whole"])
        kind, inputs, options = "Slice", [whole, *(constant(name, [at]) for name, at in ends.items())], {}
    older = helper.make_node(kind, inputs, outputs, node.name, domain=node.domain)
    older.attribute.extend(options.values())
    yield older
