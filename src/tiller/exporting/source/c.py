"""A program as C99: a header, the source, and a test to run on the target."""

import ast
import re
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from tiller.core.trees import Array
from tiller.exporting.source.names import comment_text, identifiers
from tiller.exporting.source.program import Program, Signal, Variable
from tiller.exporting.source.spelling import (
    CHOICE,
    COMMON_SIGNS,
    EITHER,
    STATUSES,
    WARNING,
    Spelling,
    decimal,
    wrapped,
)
from tiller.exporting.source.vectors import Vectors

_FUNCTIONS = {"abs": "fabsf({})", "min": "fminf({}, {})", "max": "fmaxf({}, {})", "clamp": "clamp({}, {}, {})"}


class CFiles(Spelling):
    """The texts of STEM.h, STEM.c and STEM_test.c. Every public name in them begins with the stem."""

    signs: ClassVar = COMMON_SIGNS | {ast.Eq: "==", ast.NotEq: "!=", ast.And: "&&", ast.Or: "||", ast.Not: "!"}
    functions: ClassVar = (
        {name: name + "f({})" for name in ("sqrt", "exp", "log", "tanh", "erf")}
        | _FUNCTIONS
        | {
            "real": "(float)({})",
            "whole": "(int)({})",
        }
    )
    comment, assignment = "/* {} */", "{} = {};"
    loop = "for ({index} = 0; {index} < {count}; ++{index}) {{", "}"
    branches = "if ({}) {{", "}} else if ({}) {{", "} else {", "}"

    def __init__(self, program: Program, stem: str) -> None:
        self._program, self._stem, self._state = program, stem, program.variables("state")
        self.prefix = re.sub("^(?=[0-9])", "loop_", identifiers([stem])[0])

    def number(self, value: Any) -> str:
        if not isinstance(value, float):
            return str(int(value))
        return "NAN" if np.isnan(value) else "-" * (value < 0) + "INFINITY" if np.isinf(value) else decimal(value) + "f"

    def element(self, name: str, indices: Sequence[str]) -> str:
        return "state->" * (name in self._state) + name + "".join(f"[{each}]" for each in indices)

    def choice(self, test: ast.expr, yes: ast.expr, no: ast.expr) -> tuple[str, int]:
        return "{} ? {} : {}".format(*(self.expression(each, EITHER) for each in (test, yes, no))), CHOICE

    def addition(self, target: ast.expr, value: ast.expr) -> str:
        return f"{self.expression(target)} += {self.expression(value)};"

    def header(self) -> str:
        program, name, big = self._program, self.prefix, self.prefix.upper()
        choices = [Signal(label, "") for label in program.labels]
        members = (f"    {_declaration(*each)};{_remark(each[1].comment)}" for each in self._state.items())
        return _lines(
            _block(
                [
                    "A policy from Tiller. It uses no heap, no globals that change, and only libm.",
                    *program.facts(),
                    WARNING,
                ]
            ),
            f"#ifndef {big}_H_INCLUDED\n#define {big}_H_INCLUDED\n",
            '#ifdef __cplusplus\nextern "C" {\n#endif\n',
            "/* The places in `readings`. */",
            _enumeration(f"{big}_IN", program.readings, f"{big}_READINGS"),
            "/* The places in `actions`. */",
            _enumeration(f"{big}_OUT", program.actions, f"{big}_ACTIONS"),
            *(
                ["/* The values of the action. */", _enumeration(f"{big}_CHOICE", choices, f"{big}_CHOICES")]
                * bool(choices)
            ),
            f"enum {{ {big}_OK, {big}_OUTSIDE_LOGS, {big}_BAD_READING }};\n",
            "typedef struct {",
            *members,
            f"}} {name}_state;\n",
            "/* Call this before the first step, and after any pause in the steps. */",
            f"void {name}_reset({name}_state *state);\n",
            _block([f"One control step. It returns {STATUSES}"]),
            f"int {name}_step({name}_state *state, const float *readings, float *actions);\n",
            f"/* In {self._stem}_test.c. It returns how many of its steps differ from the trained policy's. */",
            f"int {name}_test(float *largest_difference);\n",
            "#ifdef __cplusplus\n}\n#endif\n\n#endif",
        )

    def source(self) -> str:
        program, name = self._program, self.prefix
        body = list(self.statements(program.body, 1))
        clamp = "static float clamp(float x, float least, float most)\n{\n    return fminf(fmaxf(x, least), most);\n}\n"
        constants = program.variables("constant")
        weights = {key: each for key, each in constants.items() if key[-1].isdigit()}
        return _lines(
            f"/* A policy from Tiller. {self._stem}.h describes it. Export it again instead of editing this file. */",
            f'#include "{self._stem}.h"\n\n#include <math.h>\n',
            "#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__",
            '#error "The guards need NaN and infinity. Compile this file without -ffast-math."\n#endif\n',
            *(self._constant(key, each) for key, each in constants.items() if key not in weights),
            *(["\n/* The network, as it was trained. */"] if weights else []),
            *(self._constant(*each) for each in weights.items()),
            "",
            *([clamp] if any("clamp(" in line for line in body) else []),
            f"void {name}_reset({name}_state *state)\n{{",
            f"    static const {name}_state first = {{",
            *(wrapped(f".{key} = {self._first(each.values)},", " " * 8, 4) for key, each in self._state.items()),
            "    };\n    *state = first;\n}\n",
            f"int {name}_step({name}_state *state, const float *readings, float *actions)\n{{",
            *self._locals(),
            "",
            *body,
            "    return status;\n}",
        )

    def test(self, vectors: Vectors) -> str:
        name, big = self.prefix, self.prefix.upper()
        tables = {
            "readings": Variable("constant", vectors.readings),
            "expected": Variable("constant", vectors.actions),
            "statuses": Variable("constant", vectors.statuses),
            "tolerance": Variable("constant", vectors.tolerance),
        }
        about = [
            "Made-up readings, some of them bad, and what the trained policy did with them.",
            f"On the target, link this file and check that {name}_test returns 0. On a computer:",
            f"cc -DTEST_MAIN {self._stem}.c {self._stem}_test.c -lm && ./a.out",
        ]
        return _lines(
            _block(about),
            f'#include "{self._stem}.h"\n\n#include <math.h>\n',
            *(self._constant(*each) for each in tables.items()),
            _TEST.format(name=name, big=big, steps=len(vectors.readings)),
        )

    def _locals(self) -> Iterator[str]:
        yield "    int status;"
        for key, each in self._program.variables("local").items():
            # A compiler cannot see that `chosen` is read only after it is set.
            yield f"    {_declaration(key, each)}{' = {0}' if key == 'chosen' else ''};"

    def _constant(self, name: str, constant: Variable) -> str:
        opening, values = f"static const {_declaration(name, constant)} = ", constant.values
        text = wrapped(f"{opening}{self._braced(values)};", "", 4) if values.ndim == 1 else ""
        text = (
            text or _lines(f"{opening}{{", *(wrapped(self._braced(row) + ",", "    ", 1) for row in values), "};")[:-1]
        )
        return f"/* {constant.comment} */\n{text}" if constant.comment else text

    def _first(self, values: Array) -> str:
        return self._braced(values) if values.any() else "{" * values.ndim + "0" + "}" * values.ndim

    def _braced(self, values: Any) -> str:
        return "{" + ", ".join(map(self._braced, values)) + "}" if np.ndim(values) else self.number(values.item())


def _declaration(name: str, variable: Variable) -> str:
    kind = "float" if variable.values.dtype.kind == "f" else "int"
    return f"{kind} {name}" + "".join(f"[{size}]" for size in variable.values.shape)


def _enumeration(prefix: str, signals: Sequence[Signal], count: str) -> str:
    names = [f"{prefix}_{each.upper()}," for each in identifiers(signal.name for signal in signals)]
    remarks = (_remark(comment_text(": ".join(filter(None, signal)))) for signal in signals)
    rows = (f"    {name:{max(map(len, names))}}{remark}" for name, remark in zip(names, remarks, strict=True))
    return _lines("enum {", *rows, f"    {count}", "};")


def _remark(text: str) -> str:
    return f" /* {text} */" if text else ""


def _block(sentences: Sequence[str]) -> str:
    return "/*\n" + "\n".join(wrapped(each, " * ") for each in sentences) + "\n */"


def _lines(*lines: str) -> str:
    return "\n".join(lines) + "\n"


_TEST = """
int {name}_test(float *largest_difference)
{{
    {name}_state state;
    float actions[{big}_ACTIONS];
    int step, i, failures = 0;

    *largest_difference = 0.0f;
    {name}_reset(&state);
    for (step = 0; step < {steps}; ++step) {{
        int same = {name}_step(&state, readings[step], actions) == statuses[step];
        for (i = 0; i < {big}_ACTIONS; ++i) {{
            float difference = fabsf(actions[i] - expected[step][i]);
            same = same && difference <= tolerance[i];
            *largest_difference = fmaxf(*largest_difference, difference);
        }}
        failures += !same;
    }}
    return failures;
}}

#ifdef TEST_MAIN
#include <stdio.h>

int main(void)
{{
    float largest;
    int failures = {name}_test(&largest);
    printf("%d of {steps} steps differ. The largest difference is %g\\n", failures, (double)largest);
    return failures != 0;
}}
#endif"""
