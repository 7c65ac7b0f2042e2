"""What operators are lowered to: loops, matrix products, and calls that stay in torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import torch

from tiller.engine.native.views import Shape
from tiller.engine.recording import Call, View

Combine: TypeAlias = Literal["sum", "max", "min"]
POSITION = -1
"""The buffer of a view whose elements are their own offsets."""
RELU = "self <= 0 ? 0 : self"
GATE = "self <= 0 ? 0 : grad_output"


class Operand(NamedTuple):
    name: str
    source: View | float
    dtype: torch.dtype
    """What it is converted to before the formula reads it."""
    is_address: bool = False
    """The formula gets a pointer to the element, from which it indexes."""


class Assignment(NamedTuple):
    """out = formula(operands), for each element. All its views have the shape of its loop."""

    out: View
    formula: str
    """A C expression of the operands' names. It is always Tiller's own text."""
    dtype: torch.dtype
    operands: tuple[Operand, ...]
    combine: Combine | None = None
    """How values that fall on one element of `out` are joined. Without a `place`, that starts from nothing."""
    place: str | None = None
    """A C expression for how far beyond its place in `out` a value goes."""
    is_stored: bool = True
    """False where only later assignments of the same loop read it."""

    def views(self) -> list[View]:
        return [self.out, *(each.source for each in self.operands if isinstance(each.source, View))]

    def rearranged(self, shape: Shape, strides_of: Callable[[Shape], Shape]) -> "Assignment":
        def moved(view: View) -> View:
            return View(view.buffer, view.dtype, shape, strides_of(view.strides), view.offset)

        operands = tuple(
            Operand(name, moved(source) if isinstance(source, View) else source, dtype, is_address)
            for name, source, dtype, is_address in self.operands
        )
        return Assignment(moved(self.out), self.formula, self.dtype, operands, *self[4:])


@dataclass
class Loop:
    shape: Shape
    assignments: list[Assignment]

    @property
    def reads(self) -> Iterator[View]:
        for assignment in self.assignments:
            yield from (view for view in assignment.views()[not assignment.place :] if view.buffer != POSITION)

    @property
    def writes(self) -> Iterator[View]:
        return (assignment.out for assignment in self.assignments)


@dataclass
class Product:
    """out = finish(left right + bias), all float32, and each with three axes: batch, rows and columns."""

    out: View
    left: View
    right: View
    bias: View | None = None
    finish: Literal["plain", "relu", "gate"] = "plain"
    gate: View | None = None
    """Where this is not positive, the result is 0. That is the gradient of a ReLU."""

    @property
    def reads(self) -> Iterator[View]:
        return (view for view in (self.left, self.right, self.bias, self.gate) if view)

    @property
    def writes(self) -> Iterator[View]:
        yield self.out


Instruction: TypeAlias = Loop | Product | Call
