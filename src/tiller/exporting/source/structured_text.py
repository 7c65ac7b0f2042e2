"""A program as one IEC 61131-3 function block, in the plain subset that PLC makers share."""

import ast
import csv
import io
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from tiller.exporting.source.names import comment_text, identifiers
from tiller.exporting.source.program import Program, Signal, Variable, variable
from tiller.exporting.source.spelling import COMMON_SIGNS, STATUSES, WARNING, WHOLE, Spelling, decimal, wrapped
from tiller.exporting.source.vectors import Vectors

_TYPES = {"f": "REAL", "i": "INT", "b": "BOOL"}
# Abramowitz and Stegun's formula 7.1.28, which is good to 3e-7.
_ERF = (
    "1.0 + {a} * (0.0705230784 + {a} * (0.0422820123 + {a} * (0.0092705272 + {a} * (0.0001520143"
    " + {a} * (0.0002765672 + {a} * 0.0000430638)))))"
)


class FunctionBlock(Spelling):
    """Each of the user's names has the prefix `in_` or `out_`, so none is a keyword."""

    signs: ClassVar = COMMON_SIGNS | {ast.Eq: "=", ast.NotEq: "<>", ast.And: "AND", ast.Or: "OR", ast.Not: "NOT "}
    functions: ClassVar = {
        "abs": "ABS({})",
        "min": "MIN({}, {})",
        "max": "MAX({}, {})",
        "clamp": "LIMIT({1}, {0}, {2})",
        "sqrt": "SQRT({})",
        "log": "LN({})",
        "real": "INT_TO_REAL({})",
        "whole": "REAL_TO_INT({})",
        # An overflow stops some PLCs. The standard has neither of the last two functions.
        "exp": "EXP(LIMIT(-80.0, {}, 80.0))",
        "tanh": "(1.0 - 2.0 / (EXP(2.0 * LIMIT(-10.0, {}, 10.0)) + 1.0))",
        "erf": f"(SEL(({{0}}) < 0.0, 1.0, -1.0) * (1.0 - EXP(-16.0 * LN({_ERF.format(a='MIN(ABS({0}), 4.0)')}))))",
    }
    comment, assignment = "(* {} *)", "{} := {};"
    loop = "FOR {index} := 0 TO {last} DO", "END_FOR;"
    branches = "IF {} THEN", "ELSIF {} THEN", "ELSE", "END_IF;"

    def __init__(self, program: Program, stem: str) -> None:
        self._program, self._name = program, f"FB_{identifiers([stem])[0]}"
        self.inputs, self.outputs = (
            [f"{prefix}_{name}" for name in identifiers(signal.name for signal in signals)]
            for prefix, signals in (("in", program.readings), ("out", program.actions))
        )

    def number(self, value: Any) -> str:
        return decimal(value).upper() if isinstance(value, float) else str(value).upper()

    def element(self, name: str, indices: Sequence[str]) -> str:
        return f"{name}[{', '.join(indices)}]" if indices else name

    def choice(self, test: ast.expr, yes: ast.expr, no: ast.expr) -> tuple[str, int]:
        return f"SEL({', '.join(map(self.expression, (test, no, yes)))})", WHOLE

    def source(self) -> str:
        program = self._program
        choices = ", ".join(f"{at} is {comment_text(label)}" for at, label in enumerate(program.labels))
        about = [
            "A policy from Tiller. Export it again instead of editing it.",
            *program.facts(),
            f"The status is {STATUSES}",
        ]
        about += [f"Of the choices, {choices}."] * bool(choices)
        working = {"readings": program.readings, "actions": program.actions}
        scratch = {name: variable("local", np.zeros(len(signals))) for name, signals in working.items()}
        lines = [
            "(*",
            *(wrapped(sentence, "    ") for sentence in (*about, WARNING)),
            "*)",
            f"FUNCTION_BLOCK {self._name}",
            "VAR_INPUT",
            "    automatic : BOOL := FALSE; (* FALSE is manual: the outputs follow any positions in force, or hold. *)",
            "    readings_good : BOOL := TRUE; (* FALSE gives status 2, as for an input with bad quality. *)",
            "    restart : BOOL := FALSE; (* Forget the past, as is needed after any pause in the calls. *)",
            *_signals(self.inputs, program.readings),
            "END_VAR",
            "VAR_OUTPUT",
            *_signals(self.outputs, program.actions),
            "    status : INT;",
            "END_VAR",
            "VAR CONSTANT",
            *(self._declaration(*each) for each in program.variables("constant").items()),
            "END_VAR",
            "VAR",
            *(self._declaration(*each) for each in (program.variables("state") | scratch).items()),
            *(self._declaration(*each) for each in program.variables("local").items()),
            "END_VAR\n",
            *self.statements(self._restart()),
            *(f"readings[{at}] := {name};" for at, name in enumerate(self.inputs)),
            "",
            *self.statements(program.body),
            *(f"{name} := actions[{at}];" for at, name in enumerate(self.outputs)),
            "END_FUNCTION_BLOCK\n",
        ]
        return "\n".join(lines)

    def test(self, vectors: Vectors) -> str:
        """A table of steps to play through the block, in automatic."""
        table = csv.writer(text := io.StringIO(), lineterminator="\n")
        table.writerow([*self.inputs, *self.outputs, "status"])
        for readings, actions, status in zip(vectors.readings, vectors.actions, vectors.statuses, strict=True):
            table.writerow([*map(str, readings), *map(str, actions), status])
        return text.getvalue()

    def _restart(self) -> list[ast.stmt]:
        """The last action stays, so that a restart during a fault moves nothing."""
        state = {name: each.values for name, each in self._program.variables("state").items()}
        lines = [f"{name} = {state[name].item()}" for name in ("guarded_steps", "easing") if name in state]
        for name, first in state.items():
            if name.startswith("memory") and "guarded_steps" not in state:  # That alone clears a task's memory.
                lines += [f"{name}[{at}] = {value}" for at, value in enumerate(first.tolist())]
        return ast.parse(f"if restart: {'; '.join(lines)}").body if lines else []

    def _declaration(self, name: str, variable: Variable) -> str:
        values, kind = variable.values, _TYPES[variable.values.dtype.kind]
        first = ", ".join(map(self.number, values.flatten().tolist()))
        if values.ndim:
            kind, first = f"ARRAY[{', '.join(f'0..{size - 1}' for size in values.shape)}] OF {kind}", f"[{first}]"
        text = f"{name} : {kind} := {first};" if variable.kind == "constant" or values.any() else f"{name} : {kind};"
        return f"    (* {variable.comment} *)\n" * bool(variable.comment) + wrapped(text, "    ", 4)


def _signals(names: Sequence[str], signals: Sequence[Signal]) -> Iterator[str]:
    for name, signal in zip(names, signals, strict=True):
        yield f"    {name} : REAL; (* {comment_text(': '.join(signal))} *)"
