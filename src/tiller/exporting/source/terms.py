"""What a policy computes, as a formula for each number. Formulas are in the language of `program.py`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from tiller.core import TillerError
from tiller.core.trees import Array

SOFTMAX = "softmax"
"""The formula of a term that is known only to keep the order of its row, which is all that a choice needs."""


class UnwritableError(TillerError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"This policy cannot be written as C or Structured Text, since it {cause}. Export it as .onnx, or train"
            " an agent with a plain network, such as pathwise, td3bc or bc."
        )


@dataclass(frozen=True)
class Number:
    value: float
    name: str = "constant"
    """Of the parameter that it comes from."""


@dataclass(frozen=True)
class Cell:
    """An element of one of the program's arrays."""

    array: str
    index: int


@dataclass(eq=False)
class Stage:
    """The terms that one operator gives. They share an array, if they need one."""

    terms: list["Term"] = field(default_factory=list, repr=False)
    inputs: list["Value"] = field(default_factory=list, repr=False)
    """What the stage reads as a whole, beside the operands of its terms."""

    def add(self, formula: str = "", *operands: "Value") -> "Term":
        self.terms.append(Term(self, formula, operands))
        return self.terms[-1]


@dataclass(eq=False, kw_only=True)
class Layer(Stage):
    """The terms are `weight @ inputs + bias`."""

    weight: Array
    bias: Array


class Choice(Stage):
    """The one term is the place of the first of the largest inputs."""


@dataclass(eq=False, repr=False)
class Term:
    stage: Stage
    formula: str
    """With a `{}` for each operand."""
    operands: tuple["Value", ...]


Value: TypeAlias = Number | Cell | Term


def count_uses(outputs: Iterable[Value]) -> Counter[Value]:
    """How often each value is read on the way to `outputs`."""
    uses, stages, waiting = Counter[Value](), set[Stage](), list(outputs)
    while waiting:
        uses[value := waiting.pop()] += 1
        if isinstance(value, Term) and uses[value] == 1:
            waiting += [*value.operands, *(() if value.stage in stages else value.stage.inputs)]
            stages.add(value.stage)
    return uses
