"""The expressions of a task. They are checked against a list of allowed syntax, and never executed as Python."""

import ast
import functools
import itertools
import operator
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tiller.core.errors import TillerError, require_known

MOST_CHARACTERS, MOST_DEPTH = 4000, 100

Read: TypeAlias = Callable[[str, int], Any]
"""Gives the values of a name, this many steps later (or earlier, if negative), as an array or a tensor of floats."""

_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_ORDERINGS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = _ORDERINGS | {ast.Eq: operator.eq, ast.NotEq: operator.ne}
_SHIFTS = {"next": 1, "prev": -1}
_ARGUMENTS = {"abs": 1, "min": 2, "max": 2, "clip": 3, "sqrt": 1, "exp": 1, "log": 1, "tanh": 1, "next": 1, "prev": 1}
_HINTS = {ast.BitXor: " Write a power as **.", ast.BitAnd: " Write `and`.", ast.BitOr: " Write `or`."}
_TYPESET = str.maketrans("\u2013\u2212\u00d7\u201c\u201d\u2018\u2019\u00a0", "--*\"\"'' ")


def fold(text: str) -> str:
    """Text without its letter case, Unicode form or spacing, none of which tells two tags or two modes apart."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _as_typed(text: str) -> str:
    """Without the dashes, quotes and spaces that a word processor puts in. Words in quotes stay as they are."""
    pieces = re.split(r"""("[^"]*"|'[^']*')""", text)
    return "".join(piece if at % 2 else piece.translate(_TYPESET) for at, piece in enumerate(pieces))


class Expression:
    """One formula over `names`, which runs on NumPy arrays and, with gradients, on tensors.

    Comparisons and logic give 1 or 0. A NaN passes through them, so that it is never mistaken for "false".
    `place` is what messages call the expression.
    """

    def __init__(self, text: str, names: Iterable[str], place: str) -> None:
        self.text, self.place = text, place
        self._names = {unicodedata.normalize("NFKC", name): name for name in names}  # As Python reads identifiers.
        self.reads = set[tuple[str, int]]()
        """Each name that is used, with how many steps later."""
        self.words = dict[str, set[str]]()
        """The text that each name is compared with."""
        self.numbers = set[str]()
        """The names that are used as numbers."""
        self._root = self._parse()
        self._check(self._root, 0, 1)

    def __str__(self) -> str:
        return f"{self.place} ({textwrap.shorten(self.text[:200], 80, placeholder=' ...')})"

    @property
    def is_inequality(self) -> bool:
        return isinstance(self._root, ast.Compare) and all(type(each) in _ORDERINGS for each in self._root.ops)

    def evaluate(self, read: Read, library: ModuleType = np, codes: Mapping[str, float] | None = None) -> Any:
        """The value, computed with `library`: NumPy or torch. `codes` are the numbers that stand for words."""
        with np.errstate(all="ignore"):
            return self._evaluation(read, library, codes).value(self._root, 0)

    def excess(self, read: Read, library: ModuleType = np, codes: Mapping[str, float] | None = None) -> Any:
        """By how much an inequality is broken, in its own units. It is negative where the inequality holds."""
        root, evaluation = self._root, self._evaluation(read, library, codes)
        assert isinstance(root, ast.Compare)
        with np.errstate(all="ignore"):
            sides = itertools.pairwise(evaluation.value(side, 0) for side in (root.left, *root.comparators))
            excesses = [
                left - right if isinstance(sign, ast.Lt | ast.LtE) else right - left
                for sign, (left, right) in zip(root.ops, sides, strict=True)
            ]
        return functools.reduce(library.maximum, excesses)

    def _evaluation(self, read: Read, library: ModuleType, codes: Mapping[str, float] | None) -> "_Evaluation":
        like = read(*min(self.reads))
        return _Evaluation(lambda name, shift: read(self._names[name], shift), library, like, codes or {})

    def _parse(self) -> ast.expr:
        if len(self.text) > MOST_CHARACTERS:
            raise TillerError(f"{self.place} is over {MOST_CHARACTERS:,} characters long, which is the limit.")
        try:
            with warnings.catch_warnings(action="ignore"):
                # The brackets let an expression run over several lines.
                return ast.parse(f"({_as_typed(self.text)}\n)", mode="eval").body
        except (RecursionError, MemoryError):
            self._refuse_depth()
        except (SyntaxError, ValueError) as error:
            if "too many nested" in str(error):
                self._refuse_depth()
            line, column = getattr(error, "lineno", None) or 1, getattr(error, "offset", None) or 1
            rest = "".join(f"({self.text}".splitlines()[line - 1 : line])[max(column - 1, line == 1) :].strip()
            where = f"from '{rest[:30]}' on" if rest else "at its end"
            raise TillerError(f"{self} cannot be read {where}: {getattr(error, 'msg', error)}.") from None

    def _check(self, node: ast.expr, shift: int, depth: int) -> None:
        if depth > MOST_DEPTH:
            self._refuse_depth()
        parts: list[ast.expr] = []
        match node:
            case ast.Constant(value=int() | float() as number) if abs(number) < 1e300:
                pass
            case ast.Name():
                self.numbers.add(self._use(node, shift))
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() | ast.Not()):
                parts = [node.operand]
            case ast.BinOp() if type(node.op) in _ARITHMETIC:
                parts = [node.left, node.right]
            case ast.BoolOp():
                parts = node.values
            case ast.IfExp():
                parts = [node.test, node.body, node.orelse]
            case ast.Compare(ops=[ast.Eq() | ast.NotEq()], comparators=[right]) if _is_word(node.left, right):
                self._check_word(node.left, right, shift)
            case ast.Compare() if all(type(sign) in _COMPARISONS for sign in node.ops):
                parts = [node.left, *node.comparators]
            case ast.Call(func=ast.Name(id=name), keywords=[]):
                self._check_call(name, len(node.args))
                parts, shift = node.args, shift + _SHIFTS.get(name, 0)
            case _:
                hint = _HINTS.get(type(getattr(node, "op", None)), "")  # type: ignore[arg-type]
                self._refuse(
                    node,
                    f"is not allowed.{hint} An expression has numbers, the task's names, arithmetic, comparisons, and,"
                    f" or, not, `a if c else b`, and the functions {', '.join(_ARGUMENTS)}",
                )
        for part in parts:
            self._check(part, shift, depth + 1)
        if depth == 1 and not self.reads:
            raise TillerError(f"{self} uses none of the task's names, so it is the same on every row.")

    def _check_call(self, name: str, given: int) -> None:
        require_known(name, _ARGUMENTS, f"a function that {self.place} may call")
        wanted, or_more = _ARGUMENTS[name], name in ("min", "max")
        if given < wanted or (given > wanted and not or_more):
            raise TillerError(f"In {self}, {name} is given {given} values, and takes {wanted}{' or more' * or_more}.")

    def _check_word(self, one: ast.expr, other: ast.expr, shift: int) -> None:
        word, signal = (one, other) if _is_word(one) else (other, one)
        while isinstance(signal, ast.Call) and getattr(signal.func, "id", "") in _SHIFTS and len(signal.args) == 1:
            signal, shift = signal.args[0], shift + _SHIFTS[signal.func.id]  # type: ignore[attr-defined]
        if not isinstance(signal, ast.Name):
            self._refuse(word, "is text, which can only be compared with a signal")
        self.words.setdefault(self._use(signal, shift), set()).add(word.value)  # type: ignore[attr-defined]

    def _use(self, node: ast.Name, shift: int) -> str:
        require_known(node.id, self._names, f"one of the task's names, in {self}")
        if shift > 1:
            self._refuse(node, "is read more than one step ahead, and `next` can be used only once on a value")
        self.reads.add((self._names[node.id], shift))
        return self._names[node.id]

    def _refuse(self, node: ast.expr, why: str) -> NoReturn:
        piece = ast.get_source_segment(f"({self.text}\n)", node) or ""
        raise TillerError(f"In {self}, `{' '.join(piece.split())[:60]}` {why}.")

    def _refuse_depth(self) -> NoReturn:
        raise TillerError(f"{self.place} is nested over {MOST_DEPTH} levels deep, which is the limit.") from None


def _is_word(*nodes: ast.expr) -> bool:
    return any(isinstance(node, ast.Constant) and isinstance(node.value, str) for node in nodes)


class _Evaluation:
    def __init__(self, read: Read, library: Any, like: Any, codes: Mapping[str, float]) -> None:
        self.read, self.library, self.like, self.codes = read, library, like, codes

    def value(self, node: ast.expr, shift: int) -> Any:
        match node:
            case ast.Constant(value=str(word)):
                return self.number(self.codes.get(fold(word), -1))
            case ast.Constant(value=int() | float() as number):
                return self.number(number)
            case ast.Name():
                return self.read(node.id, shift)
            case ast.UnaryOp(op=ast.Not()):
                return 1 - self.truth(self.value(node.operand, shift))
            case ast.UnaryOp():
                operand = self.value(node.operand, shift)
                return -operand if isinstance(node.op, ast.USub) else operand
            case ast.BinOp():
                return _ARITHMETIC[type(node.op)](self.value(node.left, shift), self.value(node.right, shift))
            case ast.BoolOp():
                undecided = int(isinstance(node.op, ast.And))
                return self.first_decisive([self.truth(self.value(each, shift)) for each in node.values], undecided)
            case ast.Compare():
                sides = itertools.pairwise(self.value(side, shift) for side in (node.left, *node.comparators))
                tests = zip(node.ops, sides, strict=True)
                return self.first_decisive([self.compare(_COMPARISONS[type(sign)], *pair) for sign, pair in tests], 1)
            case ast.IfExp():
                test = self.truth(self.value(node.test, shift))
                chosen, other = self.only(test == 1).value(node.body, shift), self.only(test == 0)
                where = self.library.where
                return where(test == 1, chosen, where(test == 0, other.value(node.orelse, shift), test))
        assert isinstance(node, ast.Call) and isinstance(node.func, ast.Name)
        return self.call(node.func.id, [self.value(each, shift + _SHIFTS.get(node.func.id, 0)) for each in node.args])

    def call(self, name: str, values: list[Any]) -> Any:
        library = self.library
        if name in _SHIFTS:
            return values[0]
        if name in ("min", "max"):
            return functools.reduce(library.minimum if name == "min" else library.maximum, values)
        if name == "clip":
            return library.minimum(library.maximum(values[0], values[1]), values[2])
        return getattr(library, name)(values[0])

    def number(self, value: float) -> Any:
        return self.library.asarray(float(value), dtype=self.like.dtype, device=self.like.device)

    def compare(self, test: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        library = self.library
        outcome = library.where(test(left, right), self.number(1), self.number(0))
        return library.where(library.isnan(left) | library.isnan(right), self.number(np.nan), outcome)

    def truth(self, value: Any) -> Any:
        return self.compare(operator.ne, value, self.number(0))

    def first_decisive(self, truths: list[Any], undecided: int) -> Any:
        return functools.reduce(lambda earlier, later: self.library.where(earlier == undecided, later, earlier), truths)

    def only(self, rows: Any) -> "_Evaluation":
        """An evaluation that reads these rows alone, or the branch not taken would put a NaN in the gradient."""

        def read(name: str, shift: int) -> Any:
            return self.library.where(rows, self.read(name, shift), self.number(1))

        return _Evaluation(read, self.library, self.like, self.codes)
