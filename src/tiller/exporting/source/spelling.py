"""What C and Structured Text share: the walk over a program's statements, and the brackets that expressions need."""

import abc
import ast
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from tiller.exporting.source.program import loop_count

CHOICE, EITHER, BOTH, COMPARISON, SUM, PRODUCT, SIGN, WHOLE = range(8)
"""How tightly each kind of expression binds."""
_BINDING = {ast.Or: EITHER, ast.And: BOTH, ast.Add: SUM, ast.Sub: SUM, ast.Mult: PRODUCT, ast.Div: PRODUCT}
COMMON_SIGNS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.USub: "-"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="},
}
WIDTH = 116
WARNING = "This is not a safety system. Keep the interlocks and trips of the plant, and run it in shadow first."
STATUSES = (
    "0 if all is well, 1 if a reading is well outside the logs, and 2 if one is not finite or is outside its valid"
    " range. With 1 or 2, each action is held or moves to its fallback."
)


class Spelling(abc.ABC):
    """Each of the texts is a format for the parts that its name suggests."""

    signs: ClassVar[Mapping[type, str]]
    functions: ClassVar[Mapping[str, str]]
    comment: ClassVar[str]
    assignment: ClassVar[str]
    loop: ClassVar[tuple[str, str]]
    branches: ClassVar[tuple[str, str, str, str]]
    """The lines that begin the first branch, a further one and the last, and that end them all."""

    @abc.abstractmethod
    def number(self, value: Any) -> str: ...

    @abc.abstractmethod
    def element(self, name: str, indices: Sequence[str]) -> str:
        """A variable, or an element of it."""

    @abc.abstractmethod
    def choice(self, test: ast.expr, yes: ast.expr, no: ast.expr) -> tuple[str, int]: ...

    def addition(self, target: ast.expr, value: ast.expr) -> str:
        return self.assignment.format(self.expression(target), self.expression(ast.BinOp(target, ast.Add(), value)))

    def statements(self, body: Iterable[ast.stmt], depth: int = 0) -> Iterator[str]:
        margin = "    " * depth
        for at, node in enumerate(body):
            match node:
                case ast.Expr(ast.Constant(text)):
                    yield from [""] * bool(at) + [margin + self.comment.format(text)]
                case ast.Assign([target], value):
                    yield wrapped(self.assignment.format(self.expression(target), self.expression(value)), margin, 8)
                case ast.AugAssign(target, ast.Add(), value):
                    yield margin + self.addition(target, value)
                case ast.For(ast.Name(index), body=inner):
                    yield margin + self.loop[0].format(index=index, count=loop_count(node), last=loop_count(node) - 1)
                    yield from self.statements(inner, depth + 1)
                    yield margin + self.loop[1]
                case _:
                    yield from self._branches(node, depth)

    def _branches(self, node: ast.stmt, depth: int) -> Iterator[str]:
        (opening, further, last, end), margin, rest = self.branches, "    " * depth, [node]
        assert isinstance(node, ast.If)
        while len(rest) == 1 and isinstance(branch := rest[0], ast.If):
            yield margin + (opening if branch is node else further).format(self.expression(branch.test))
            yield from self.statements(branch.body, depth + 1)
            rest = branch.orelse
        if rest:
            yield margin + last
            yield from self.statements(rest, depth + 1)
        yield margin + end

    def expression(self, node: ast.expr, least: int = CHOICE) -> str:
        """In brackets if it binds less tightly than `least`."""
        text, binding = self._bare(node)
        return text if binding >= least else f"({text})"

    def _bare(self, node: ast.expr) -> tuple[str, int]:
        match node:
            case ast.Constant(value):
                return self.number(value), WHOLE
            case ast.Name(name):
                return self.element(name, []), WHOLE
            case ast.Subscript(ast.Name(name), index):
                indices = index.elts if isinstance(index, ast.Tuple) else [index]
                return self.element(name, list(map(self.expression, indices))), WHOLE
            case ast.Call(ast.Name(name), arguments):
                return self.functions[name].format(*map(self.expression, arguments)), WHOLE
            case ast.IfExp(test, yes, no):
                return self.choice(test, yes, no)
            case ast.UnaryOp(sign, operand):
                return self.signs[type(sign)] + self.expression(operand, WHOLE), SIGN
            case ast.BoolOp(sign, values):
                parts = (self.expression(each, COMPARISON) for each in values)
                return f" {self.signs[type(sign)]} ".join(parts), _BINDING[type(sign)]
            case ast.Compare(left, [sign], [right]):
                return (
                    f"{self.expression(left, SUM)} {self.signs[type(sign)]} {self.expression(right, SUM)}",
                    COMPARISON,
                )
        assert isinstance(node, ast.BinOp)
        binding = _BINDING[type(node.op)]
        second = self.expression(node.right, WHOLE if isinstance(node.right, ast.UnaryOp) else binding + 1)
        return f"{self.expression(node.left, binding)} {self.signs[type(node.op)]} {second}", binding


def decimal(value: float) -> str:
    """The shortest text that gives this float32 back. It always has a point."""
    number = np.float32(value)
    if number and not 1e-4 <= abs(number) < 1e7:
        return np.format_float_scientific(number if abs(number) > 1e-37 else 0, trim="0")  # Some refuse subnormals.
    return np.format_float_positional(number, trim="0")


def wrapped(text: str, margin: str, hanging: int = 0) -> str:
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(text, WIDTH, initial_indent=margin, subsequent_indent=margin + " " * hanging, **options)
