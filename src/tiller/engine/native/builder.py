"""The few kinds of statement in which every lowering rule is written."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import torch

from tiller.engine.native import views
from tiller.engine.native.instructions import POSITION, Assignment, Combine, Instruction, Loop, Operand
from tiller.engine.native.views import Shape
from tiller.engine.recording import View

Arguments: TypeAlias = dict[str, Any]
Rule: TypeAlias = Callable[["Builder", Arguments, list[Any]], object]
"""Takes an operator's arguments by name, and its results. Raises `NotImplementedError` to leave it to torch."""
RULES: dict[str, Rule] = {}
_MOST_UNROLLED = 8


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


class Builder:
    def __init__(self, sizes: Sequence[int], is_for_torch: Callable[[int], bool]) -> None:
        self.sizes = list(sizes)
        self.instructions: list[Instruction] = []
        self.is_for_torch = is_for_torch
        """Whether a product of so many multiplications is faster in torch."""

    def temporary(self, shape: Shape, dtype: torch.dtype) -> View:
        self.sizes.append(math.prod(shape) * dtype.itemsize)
        return View(len(self.sizes) - 1, dtype, shape, views.packed_strides(shape), 0)

    def assign(self, out: View, formula: str, dtype: torch.dtype | None = None, /, **sources: Any) -> View:
        """out = formula, with each source broadcast to `out` and converted to `dtype`, which by default is its own."""
        dtype = working_dtype(dtype or out.dtype)
        self.emit(out, formula, dtype, [Operand(name, source, dtype) for name, source in sources.items()])
        return out

    def compute(self, formula: str, /, **sources: Any) -> View:
        """As `assign`, into a new tensor with the type of the first source."""
        tensors = [source for source in sources.values() if isinstance(source, View)]
        out = self.temporary(views.broadcast_shape(tensors), working_dtype(tensors[0].dtype))
        return self.assign(out, formula, **sources)

    def copy(self, out: View, source: View) -> None:
        self.assign(out, "source", source.dtype, source=source)

    def reduce(self, combine: Combine, source: View, axes: Collection[int], dtype: torch.dtype | None = None) -> View:
        """The `axes` stay in the result, with size 1."""
        dtype = working_dtype(dtype or source.dtype)
        out = self.temporary(tuple(1 if axis in axes else size for axis, size in enumerate(source.shape)), dtype)
        if math.prod(source.shape[axis] for axis in axes) > _MOST_UNROLLED:
            self.emit(views.expand(out, source.shape), "x", dtype, [Operand("x", source, dtype)], combine=combine)
            return out
        # Written out, a short reduction is pointwise, and so fuses with what follows.
        shifts = itertools.product(*([i * source.strides[axis] for i in range(source.shape[axis])] for axis in axes))
        parts = {f"x{i}": views.laid_out(source, out.shape, source.strides, sum(at)) for i, at in enumerate(shifts)}
        return self.assign(out, _joined(combine, list(parts)), **parts)

    def emit(self, out: View, formula: str, dtype: torch.dtype, operands: Iterable[Operand], **how: Any) -> None:
        if 0 in out.shape:
            return
        expanded = []
        for name, source, kind, is_address in operands:
            require(isinstance(source, View | int | float))
            spread = views.expand(source, out.shape) if isinstance(source, View) else source
            expanded.append(Operand(name, spread, kind, is_address))
        assignment = Assignment(out, formula, dtype, tuple(expanded), **how)
        every = assignment.views()
        leading = every[1] if assignment.combine and not assignment.place else out
        shape, axes = _simplest_axes(out.shape, leading.strides, frozenset(view.strides for view in every))
        simplest = assignment.rearranged(shape, lambda strides: tuple([strides[axis] for axis in axes]))
        self.instructions.append(Loop(shape, [simplest]))


def position(shape: Shape, axis: int) -> View:
    """Each element's index along `axis`."""
    return View(POSITION, torch.int64, shape, tuple(int(each == axis % len(shape)) for each in range(len(shape))), 0)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.bfloat16 else dtype


def _joined(combine: Combine, names: list[str]) -> str:
    if combine == "sum" or len(names) == 1:
        return " + ".join(names)
    half = len(names) // 2  # A macro repeats its arguments, so a chain of them would grow exponentially.
    return f"{combine.title()}({_joined(combine, names[:half])}, {_joined(combine, names[half:])})"


@functools.lru_cache(maxsize=4096)
def _simplest_axes(shape: Shape, leading: Shape, layouts: frozenset[Shape]) -> tuple[Shape, list[int]]:
    """The axes in the order of `leading`'s memory, with neighbours joined where every layout allows."""
    sizes, axes = list[int](), list[int]()
    for axis in sorted((axis for axis, size in enumerate(shape) if size > 1), key=lambda axis: -abs(leading[axis])):
        if axes and all(strides[axes[-1]] == strides[axis] * shape[axis] for strides in layouts):
            sizes[-1], axes[-1] = sizes[-1] * shape[axis], axis
        else:
            sizes.append(shape[axis])
            axes.append(axis)
    return tuple(sizes), axes
