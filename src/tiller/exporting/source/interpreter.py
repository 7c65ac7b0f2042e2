"""Runs the text of a function block, so that it can be checked with no PLC at hand.

It knows only the Structured Text that Tiller writes, and is as strict as the standard: no type turns into another,
indices stay in bounds, and inputs and constants are never set. A REAL is a float32.
"""

import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from tiller.core import TillerError
from tiller.core.trees import Array

_TOKEN = re.compile(r"\(\*.*?\*\)|\d+\.\d+(?:E[+-]?\d+)?|\d+|[A-Z]\w*|:=|<=|>=|<>|\.\.|\S", re.DOTALL | re.ASCII)
_DTYPES = {"REAL": np.float32, "INT": np.int16, "BOOL": np.bool_}
_NUMBERS = ("REAL", "INT")
# From the loosest to the tightest: the types that they take, whether they give a BOOL, and what they do.
_OPERATORS: list[tuple[tuple[str, ...], bool, dict[str, Any]]] = [
    (("BOOL",), True, {"OR": np.logical_or}),
    (("BOOL",), True, {"AND": np.logical_and}),
    (_NUMBERS, True, {"=": operator.eq, "<>": operator.ne}),
    (_NUMBERS, True, {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}),
    (_NUMBERS, False, {"+": operator.add, "-": operator.sub}),
    (_NUMBERS, False, {"*": operator.mul, "/": operator.truediv}),
]
# The types of the result and of the arguments.
_FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "ABS": ("REAL REAL", np.abs),
    "SQRT": ("REAL REAL", np.sqrt),
    "EXP": ("REAL REAL", np.exp),
    "LN": ("REAL REAL", np.log),
    "MIN": ("REAL REAL REAL", np.minimum),
    "MAX": ("REAL REAL REAL", np.maximum),
    "LIMIT": ("REAL REAL REAL REAL", lambda low, x, high: np.minimum(np.maximum(x, low), high)),
    "SEL": ("REAL BOOL REAL REAL", lambda flag, no, yes: np.where(flag, yes, no)),
    "INT_TO_REAL": ("REAL INT", np.float32),
    "REAL_TO_INT": ("INT REAL", lambda x: np.rint(x).astype(np.int16)),
}


class _Expression(NamedTuple):
    type: str
    evaluate: Callable[[], Any]


class Interpreter:
    """An instance of the function block in `text`."""

    def __init__(self, text: str) -> None:
        self._tokens = [each for each in _TOKEN.findall(text.upper()) if not each.startswith("(*")] + [""]
        self._at = 0
        self._values: dict[str, Any] = {}
        self._declared: dict[str, tuple[str, str]] = {}
        """The section and the type of each variable."""
        self._take("FUNCTION_BLOCK")
        self._take()
        while self._tokens[self._at] in ("VAR_INPUT", "VAR_OUTPUT", "VAR"):
            section = self._take()
            section = "CONSTANT" if self._took("CONSTANT") else section
            while not self._took("END_VAR"):
                self._declare(section)
        self._run = self._statements("END_FUNCTION_BLOCK")
        self._take("END_FUNCTION_BLOCK", "")

    def __call__(self, **inputs: float) -> dict[str, Any]:
        """One call, which gives the outputs by their names in lower case. Inputs keep their last values."""
        with np.errstate(all="ignore"):
            for name, value in inputs.items():
                if self._declared.get(name.upper(), [""])[0] != "VAR_INPUT":
                    raise TillerError(f"The function block has no input '{name}'.")
                self._values[name.upper()][...] = value
            self._run()
        outputs = (name for name, (section, _) in self._declared.items() if section == "VAR_OUTPUT")
        return {name.lower(): self._values[name].item() for name in outputs}

    def _declare(self, section: str) -> None:
        name, shape = self._take(), []
        if name in self._declared or name in _FUNCTIONS or not re.fullmatch("[A-Z](_?[A-Z0-9])*", name):
            self._fail(f"'{name}' cannot be declared")
        self._take(":")
        if self._took("ARRAY"):
            shape = self._listed("[", "]", lambda: (self._take("0", ".."), int(self._take()) + 1)[1])
            self._take("OF")
        kind = self._take()
        self._declared[name], self._values[name] = (section, kind), np.zeros(shape, _DTYPES[kind])
        if self._took(":="):
            first = self._listed("[", "]", lambda: self._of_type(kind)()) if shape else self._of_type(kind)()
            self._values[name][...] = np.reshape(first, shape)
        self._take(";")

    def _statements(self, *ends: str) -> Callable[[], None]:
        statements = []
        while (word := self._tokens[self._at]) not in ends:
            statements.append({"IF": self._branches, "FOR": self._loop}.get(word, self._assignment)())
            self._take(";")

        def run() -> None:
            for statement in statements:
                statement()

        return run

    def _assignment(self) -> Callable[[], None]:
        name, place = self._place()
        if self._declared[name][0] in ("VAR_INPUT", "CONSTANT"):
            self._fail(f"'{name}' cannot be set")
        self._take(":=")
        array, value = self._values[name], self._of_type(self._declared[name][1])
        return lambda: operator.setitem(array, place(), value())

    def _branches(self) -> Callable[[], None]:
        branches = list[tuple[Callable[[], Any], Callable[[], None]]]()
        while self._took("ELSIF" if branches else "IF"):
            test, _ = self._of_type("BOOL"), self._take("THEN")
            branches.append((test, self._statements("ELSIF", "ELSE", "END_IF")))
        branches.append((lambda: True, self._statements("END_IF") if self._took("ELSE") else lambda: None))
        self._take("END_IF")
        return lambda: next(body for test, body in branches if test())()

    def _loop(self) -> Callable[[], None]:
        self._take("FOR")
        index = self._take()
        self._take(":=", "0", "TO")
        count = int(self._of_type("INT")()) + 1
        self._take("DO")
        start, body = self._at, self._statements("END_FOR")
        at_once = _is_elementwise(self._tokens[start : self._at], index)
        self._take("END_FOR")
        rounds = [np.arange(count)] if at_once else list(map(np.array, range(count)))

        def run() -> None:
            for self._values[index] in rounds:
                body()

        return run

    def _place(self) -> tuple[str, Callable[[], tuple[Any, ...]]]:
        if (name := self._take()) not in self._declared:
            self._fail(f"'{name}' is not declared")
        shape = self._values[name].shape
        indices = self._listed("[", "]", lambda: self._of_type("INT")) if shape else []
        if len(indices) != len(shape):
            self._fail(f"'{name}' has {len(shape)} axes")

        def place() -> tuple[Any, ...]:
            found = tuple(index() for index in indices)
            if any(
                each.min() < 0 if each.ndim else each < 0 for each in found
            ):  # NumPy refuses any that are too large.
                raise IndexError(f"An index of {name} is negative.")
            return found

        return name, place

    def _of_type(self, wanted: str) -> Callable[[], Any]:
        if (found := self._expression()).type != wanted:
            self._fail(f"{wanted} was expected, and not {found.type}")
        return found.evaluate

    def _expression(self, level: int = 0) -> _Expression:
        if level == len(_OPERATORS):
            return self._operand()
        (types, gives_flag, operators), left = _OPERATORS[level], self._expression(level + 1)
        while (sign := self._tokens[self._at]) in operators:
            _, right = self._take(), self._expression(level + 1)
            if left.type != right.type or left.type not in types or (sign, left.type) == ("/", "INT"):
                self._fail(f"{sign} does not take {left.type} and {right.type}")
            left = _applied("BOOL" if gives_flag else left.type, operators[sign], left, right)
        return left

    def _operand(self) -> _Expression:
        if (word := self._tokens[self._at]) in self._declared:
            (name, place), values = self._place(), self._values
            return _Expression(self._declared[name][1], lambda: values[name][place()])
        self._take()
        if word == "(":
            inner, _ = self._expression(), self._take(")")
            return inner
        if word in ("-", "NOT"):
            if ((inner := self._operand()).type == "BOOL") != (word == "NOT"):
                self._fail(f"{word} does not take {inner.type}")
            return _applied(inner.type, operator.neg if word == "-" else np.logical_not, inner)
        if word in _FUNCTIONS:
            (result, *types), arguments = _FUNCTIONS[word][0].split(), self._listed("(", ")", self._expression)
            if [each.type for each in arguments] != types:
                self._fail(f"{word} takes {', '.join(types)}")
            return _applied(result, _FUNCTIONS[word][1], *arguments)
        if word not in ("TRUE", "FALSE") and not word[:1].isdecimal():
            self._fail(f"'{word}' is not declared")
        kind = "BOOL" if word.isalpha() else "REAL" if "." in word else "INT"
        value = np.bool_(word == "TRUE") if kind == "BOOL" else _DTYPES[kind](word)
        return _Expression(kind, lambda: value)

    def _listed(self, opening: str, closing: str, read: Callable[[], Any]) -> list[Any]:
        self._take(opening)
        items = [read()]
        while self._took(","):
            items.append(read())
        self._take(closing)
        return items

    def _take(self, *expected: str) -> str:
        """These tokens, or else any one."""
        for word in expected or self._tokens[self._at : self._at + 1]:
            if not self._took(word):
                self._fail(f"'{word}' was expected")
        return self._tokens[self._at - 1]

    def _took(self, word: str) -> bool:
        self._at += (found := self._tokens[self._at] == word)
        return found

    def _fail(self, cause: str) -> NoReturn:
        near = " ".join(self._tokens[max(self._at - 6, 0) : self._at + 2])
        raise TillerError(f"The Structured Text is not valid: {cause}, at {near}")


def _applied(result: str, function: Callable[..., Array], *operands: _Expression) -> _Expression:
    parts = [each.evaluate for each in operands]
    return _Expression(result, lambda: function(*[part() for part in parts]))


def _is_elementwise(body: list[str], index: str) -> bool:
    """Whether a loop's body is `a[index] := ...`, and reads no other element of `a`. NumPy then takes it at once."""
    target = [body[0], "[", index, "]"]
    mentions = (body[at : at + 4] for at, word in enumerate(body) if word == body[0])
    return body.count(";") == 1 and all(each == target for each in mentions)
