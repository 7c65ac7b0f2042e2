"""One step of a controller, as a program that is then spelt in C or in Structured Text.

Its statements are a small part of Python's syntax, and are parsed but never run: assignments, `if`, `for` over a
`range`, and a string alone as a comment. Expressions have arithmetic, comparisons, `a if c else b`, and the functions
of floats `abs`, `min`, `max`, `clamp`, `sqrt`, `exp`, `log`, `tanh` and `erf`. `real` and `whole` turn an integer to a
float and back.
"""

import ast
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tiller.core.messages import counted
from tiller.core.trees import Array

_LIBRARY = ("sqrt", "exp", "log", "tanh", "erf")


class Variable(NamedTuple):
    """A "constant" never changes, "state" lasts from step to step, and a "local" lasts for one."""

    kind: Literal["constant", "state", "local"]
    values: Array
    """Its shape, its type (float32, int32 or bool), and what it starts as."""
    comment: str = ""


def variable(kind: Literal["constant", "state", "local"], values: Any, comment: str = "") -> Variable:
    array = np.asarray(values)
    dtype = {"b": bool, "i": np.int32}.get(array.dtype.kind, np.float32)
    return Variable(kind, array.astype(dtype), comment)


class Signal(NamedTuple):
    """A reading or an action. Both texts are the user's own, and are not yet fit for code."""

    name: str
    about: str


@dataclass(frozen=True, kw_only=True)
class Program:
    """The `text` reads the array `readings`, and sets the array `actions` and `status`."""

    text: str
    declared: dict[str, Variable]
    readings: Sequence[Signal]
    actions: Sequence[Signal]
    labels: Sequence[str]
    """What each choice is called, if the action is its index."""
    period: float | None

    @functools.cached_property
    def body(self) -> list[ast.stmt]:
        return _Conditions().visit(ast.parse(self.text)).body

    def variables(self, kind: str) -> dict[str, Variable]:
        """Those of one kind that the text uses."""
        used = {node.id for line in self.body for node in ast.walk(line) if isinstance(node, ast.Name)}
        return {name: each for name, each in self.declared.items() if each.kind == kind and name in used}

    def size(self, kind: str) -> int:
        """In bytes, counting four for every value."""
        return 4 * sum(each.values.size for each in self.variables(kind).values())

    def facts(self) -> list[str]:
        counts = sum(map(_operations, self.body), Counter[str]())
        calls = ", ".join(f"{counts[name]:,} of {name}" for name in _LIBRARY if counts[name])
        return [
            f"Call it once every {self.period:g} s." if self.period else "Call it once for each step of the logs.",
            f"Memory: {counted(self.size('constant'), 'byte')} of constants, {self.size('state'):,} of state, and"
            f" {self.size('local'):,} to work in.",
            f"A step takes at most {counts['']:,} arithmetic operations and comparisons"
            + (f", and these calls: {calls}." if calls else "."),
        ]


class _Conditions(ast.NodeTransformer):
    """A flag is a float in a formula. Where one is tested as soon as it is made, its condition serves instead."""

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Compare(ast.IfExp(test, ast.Constant(1.0), ast.Constant(0.0)), [ast.NotEq()], [ast.Constant(0.0)]):
                return test
        return node


def _operations(node: ast.AST) -> Counter[str]:
    """Calls of the maths library by name, and the other operations under "". Indices do not count."""

    def total(nodes: Any) -> Counter[str]:
        return sum(map(_operations, nodes), Counter[str]())

    match node:
        case ast.For(body=body):
            return Counter({name: count * loop_count(node) for name, count in total(body).items()})
        case ast.If(test, body, otherwise):
            return _operations(test) + (total(body) | total(otherwise))
        case ast.Call(ast.Name(name), arguments):
            return total(arguments) + Counter({name if name in _LIBRARY else "": 2 if name == "clamp" else 1})
        case ast.Subscript():
            return Counter()
    return total(ast.iter_child_nodes(node)) + Counter({"": isinstance(node, ast.BinOp | ast.Compare | ast.AugAssign)})


def loop_count(loop: ast.For) -> int:
    assert isinstance(loop.iter, ast.Call)
    return ast.literal_eval(loop.iter.args[0])


def plus(index: str, offset: int) -> str:
    return f"{index} + {offset}" if offset else index
