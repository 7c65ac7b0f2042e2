"""Checks on a log's arrays. Each names the array and the row that is wrong."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Discrete, MultiDiscrete, Spec
from tiller.core.trees import Array, Tree
from tiller.data.dataset import plain_row
from tiller.data.io.buffers import Rows, chunk_slices


def require_columns(columns: Mapping[str, Rows], source: str) -> None:
    """Require numbers in every column, and as many rows as "actions" has. No value is read."""
    for name, values in columns.items():
        if not values.shape or not math.prod(values.shape):
            raise TillerError(f"{source}: {name} is empty, or is one value where a row for each step is needed.")
        if values.dtype.kind not in "biuf":
            raise TillerError(f"{source}: {name} must hold numbers, not {values.dtype}.")
    steps = len(columns["actions"])
    for name, values in columns.items():
        if len(values) != steps:
            raise TillerError(f"{source}: {name} has {len(values):,} rows, but actions has {steps:,}.")


def require_finite(
    values: Array, name: str, source: str, locate: Callable[[int], str] = plain_row, first: int = 0
) -> None:
    """`first` is the number of the row with which `values` begin."""
    for span in chunk_slices(values) if values.dtype.kind == "f" else ():
        if not (finite := np.isfinite(block := values[span])).all():
            row, *element = np.unravel_index(finite.argmin(), block.shape)
            column, place = name + "".join(f"[{index}]" for index in element), locate(first + span.start + int(row))
            raise TillerError(f"{source}: {column} is {block[(row, *element)]} at {place}. Mend or remove that step.")


def per_step(values: Rows, name: str, source: str) -> Array:
    if math.prod(values.shape) != len(values):
        raise TillerError(f"{source}: {name} must hold one number a step, but has shape {values.shape}.")
    return np.asarray(values).reshape(-1)


def as_flags(values: Rows, name: str, source: str) -> Array:
    """A column of zeros and ones as booleans, (N,)."""
    flags = per_step(values, name, source)
    if flags.dtype != bool and (wrong := (flags != 0) & (flags != 1)).any():
        raise TillerError(f"{source}: {name} holds {flags[wrong.argmax()]} at row {wrong.argmax()}; a flag is 0 or 1.")
    return flags.astype(bool)


def conform(values: Tree, spec: Spec, name: str, source: str, locate: Callable[[int], str] = plain_row) -> Tree:
    """`values` (N, ...) in the shape that `spec` gives each row, or an error that says how they differ from it."""
    if isinstance(spec, Mapping) or isinstance(values, Mapping):
        held, wanted = (sorted(tree) if isinstance(tree, Mapping) else "one array" for tree in (values, spec))
        if not isinstance(spec, Mapping) or held != wanted:
            raise TillerError(f"{source}: the {name} are {held}, but must be {wanted}.")
        return {key: conform(values[key], spec[key], f"{name}.{key}", source, locate) for key in sorted(spec)}
    shape = () if isinstance(spec, Discrete) else spec.shape
    if [size for size in values.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise TillerError(f"{source}: the {name} have shape {values.shape[1:]}, but must be {spec}.")
    values = values.reshape(len(values), *shape)
    if not isinstance(spec, Box):
        start, size = np.array((spec.starts, spec.sizes) if isinstance(spec, MultiDiscrete) else (spec.start, spec.n))
        wrong = ((values < start) | (values >= start + size) | (values % 1 != 0)).reshape(len(values), -1).any(1)
        if wrong.any():
            held = f"{values[wrong.argmax()]} at {locate(int(wrong.argmax()))}"
            raise TillerError(f"{source}: the {name} hold {held}, but must be {spec}.")
        return values.astype(np.int64, copy=False)
    if spec.is_image and values.dtype != np.uint8:
        raise TillerError(f"{source}: the {name} hold {values.dtype}, but must be images of bytes (uint8, 0 to 255).")
    return values
