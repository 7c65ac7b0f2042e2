"""Minari's spaces as specs, and its stored values as arrays."""

import io
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import pyarrow as pa
from PIL import Image

from tiller.core import Box, Discrete, MultiDiscrete, Spec, TillerError
from tiller.core.declared_action import DeclaredAction
from tiller.core.trees import Array
from tiller.data.io import limits
from tiller.data.io.buffers import chunk_slices

_FRAMES_AT_ONCE = 64


def spec_from_space(space: Mapping[str, Any], source: str, notes: list[str], path: tuple[str, ...] = ()) -> Spec:
    """A Tuple becomes a dict with the keys "0", "1" and so on. Text within either is left out."""
    limits.require_shallow(len(path), source)
    match space["type"]:
        case "Dict" | "Tuple":
            parts = space["subspaces"]
            parts = parts if isinstance(parts, Mapping) else {str(at): part for at, part in enumerate(parts)}
            limits.require_few_columns(len(parts), source)
            kept = [key for key in sorted(parts) if parts[key]["type"] != "Text"]
            notes += [f"'{'.'.join((*path, key))}' is text, and is left out." for key in parts if key not in kept]
            if kept:
                return {key: spec_from_space(parts[key], source, notes, (*path, key)) for key in kept}
        case "Box":
            return Box(space["shape"], space["low"], space["high"], space["dtype"])
        case "Discrete":
            return Discrete(space["n"], space.get("start", 0))
        case "MultiDiscrete" if np.ndim(space["nvec"]) == 1:
            return MultiDiscrete(tuple(space["nvec"]), tuple(space.get("start", [0] * len(space["nvec"]))))
        case "MultiBinary":
            return Box(tuple(np.atleast_1d(space["n"])), 0, 1, "int8")
    raise TillerError(
        f"{source} has a {space['type']} space that Tiller does not handle. It handles Box, Discrete, flat"
        " MultiDiscrete and MultiBinary spaces, and Dicts and Tuples of them."
    )


def declared_action(space: Mapping[str, Any], source: str, depth: int = 0) -> DeclaredAction:
    limits.require_shallow(depth, source)
    match kind := space["type"]:
        case "Dict" | "Tuple":
            parts = space["subspaces"].items() if kind == "Dict" else list(enumerate(space["subspaces"]))
            limits.require_few_columns(len(parts), source)
            return DeclaredAction(kind, parts={str(key): declared_action(one, source, depth + 1) for key, one in parts})
        case "Discrete" | "MultiDiscrete":
            sizes, start = np.array(space["n" if kind == "Discrete" else "nvec"]), np.array(space.get("start", 0))
            return DeclaredAction(kind, Box(sizes.shape, start, start + sizes - 1, space.get("dtype", "int64")))
    return DeclaredAction(kind, cast(Box, spec_from_space(space, source, [])))


def stored_actions(declared: DeclaredAction) -> Spec:
    """The arrays in which such actions are stored."""
    return declared.values or {key: stored_actions(part) for key, part in declared.parts.items()}


def stored_leaves(node: Any, spec: Spec, name: str) -> Iterator[tuple[str, Any, Spec]]:
    """Each leaf of an HDF5 group or an Arrow struct, with its dotted name and its spec, in sorted order."""
    if not isinstance(spec, Mapping):
        yield name, node, spec
        return
    for key in sorted(spec):
        child = node.field(key) if isinstance(node, pa.StructArray) else node[key if key in node else f"_index_{key}"]
        yield from stored_leaves(child, spec[key], f"{name}.{key}")


def blocks(node: Any, spec: Spec, rows: int) -> Iterator[Array]:
    """The first `rows` values of a leaf, a few megabytes at a time."""
    shape = getattr(spec, "shape", ())
    if _is_jpeg(node, spec):
        for at in range(0, rows, _FRAMES_AT_ONCE):
            frames = node[at : min(at + _FRAMES_AT_ONCE, rows)]
            yield np.stack([_decode(frame, shape) for frame in (frames.to_pylist() if _is_arrow(node) else frames)])
    elif _is_arrow(node):
        values = node[:rows]
        while isinstance(values, pa.FixedSizeListArray | pa.ListArray):
            values = values.flatten()
        yield values.to_numpy(zero_copy_only=False).reshape(rows, *shape)
    else:
        yield from (node[span.start : min(span.stop, rows)] for span in chunk_slices(node) if span.start < rows)


def _is_arrow(node: Any) -> bool:
    return isinstance(node, pa.Array)


def _is_jpeg(node: Any, spec: Spec) -> bool:
    """Older datasets are raw and say nothing, so the stored shape and the signature decide, not the metadata."""
    if _is_arrow(node):
        return pa.types.is_binary(node.type)
    is_picture = isinstance(spec, Box) and spec.dtype == "uint8" and len(spec.shape) >= 2
    return is_picture and node.ndim <= 2 and bytes(node[0][:2]) == b"\xff\xd8"


def _decode(frame: Any, shape: tuple[int, ...]) -> Array:
    with Image.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) as image:
        if image.size[::-1] != shape[:2]:
            raise ValueError(f"a frame is {image.size[::-1]}, but its space is {shape}")
        return np.asarray(image).reshape(shape)
