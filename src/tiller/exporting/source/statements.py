"""From the formulas of a traced policy to statements: loops where elements are alike, and plain lines elsewhere."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tiller.exporting.source.names import identifiers
from tiller.exporting.source.program import Variable, plus, variable
from tiller.exporting.source.terms import (
    SOFTMAX,
    Cell,
    Choice,
    Layer,
    Number,
    Stage,
    Term,
    UnwritableError,
    Value,
    count_uses,
)
from tiller.tasks.guards import LARGEST

_SHORTEST_LOOP, _MOST_OPERANDS = 4, 24


class _Line(NamedTuple):
    target: Cell
    formula: str
    operands: list[Number | Cell]


class Statements:
    """Gathers the `variables` that its statements need. A term gets an array only if it is read more than once."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self._lines: list[str] = []
        self._uses, self._numbers = Counter[Value](), Counter[str]()
        self._stored: dict[Term, Cell] = {}

    def assign(self, outputs: Mapping[str, Sequence[Value]]) -> list[str]:
        """The lines that compute `outputs`, by the names of their arrays."""
        self._lines, self._stored, self._uses = [], {}, count_uses(itertools.chain(*outputs.values()))
        for array, values in outputs.items():
            self._write([_Line(Cell(array, at), *self._spell(value)) for at, value in enumerate(values)])
        return self._lines

    def _spell(self, value: Value) -> tuple[str, list[Number | Cell]]:
        if not isinstance(value, Term):
            return "{}", [value]
        if value not in self._stored:
            if type(value.stage) is Stage and self._uses[value] == 1:
                formula, operands = self._expand(value)
                if len(operands) <= _MOST_OPERANDS:
                    return formula, operands
            self._store(value.stage)
        return "{}", [self._stored[value]]

    def _expand(self, term: Term) -> tuple[str, list[Number | Cell]]:
        if term.formula == SOFTMAX:
            raise UnwritableError("uses the operator 'softmax'")
        parts = list(map(self._spell, term.operands))
        return term.formula.format(*(formula for formula, _ in parts)), [each for _, some in parts for each in some]

    def _store(self, stage: Stage) -> None:
        terms = stage.terms
        if isinstance(stage, Layer):
            array = self._layer(stage)
        elif isinstance(stage, Choice):
            array = self._choice(stage)
        else:
            parts = list(map(self._expand, terms := [each for each in terms if self._uses[each]]))
            array = self._declare("local", "values", np.zeros(len(terms)))
            self._write([_Line(Cell(array, at), *part) for at, part in enumerate(parts)])
        self._stored |= {term: Cell(array, at) for at, term in enumerate(terms)}

    def _layer(self, layer: Layer) -> str:
        """The inner loop is over the outputs, so that no sum waits for the one before it."""
        first, (outputs, inputs) = self._side_by_side(layer.inputs), layer.weight.shape
        array = self._declare("local", "layer", np.zeros(outputs))
        weight, bias = (
            self._declare("constant", "weight", layer.weight.T),
            self._declare("constant", "bias", layer.bias),
        )
        self._lines += [
            f'"A layer from {inputs} values to {outputs}."',
            f"for i in range({outputs}):",
            f"    {array}[i] = {bias}[i]",
            f"for j in range({inputs}):",
            f"    for i in range({outputs}):",
            f"        {array}[i] += {weight}[j, i] * {first.array}[{plus('j', first.index)}]",
        ]
        return array

    def _choice(self, choice: Choice) -> str:
        first, array = self._side_by_side(choice.inputs), self._declare("local", "choice", np.zeros(1))
        self.variables["best"] = variable("local", 0)
        self._lines += [
            '"Choose the first of the largest."',
            "best = 0",
            f"for i in range({len(choice.inputs)}):",
            f"    if {first.array}[{plus('i', first.index)}] > {first.array}[{plus('best', first.index)}]:",
            "        best = i",
            f"{array}[0] = real(best)",
        ]
        return array

    def _side_by_side(self, values: list[Value]) -> Cell:
        """The first of the cells in a row that hold `values`."""
        parts = list(map(self._spell, values))
        read = [next((each for each in operands if isinstance(each, Cell)), Cell("", 0)) for _, operands in parts]
        in_a_row = read == [Cell(read[0].array, read[0].index + at) for at in range(len(read))]
        if in_a_row and read[0].array and all(formula == "{}" for formula, _ in parts):
            return read[0]
        if not (in_a_row and all(map(self._is_activation, values))):  # An activation overwrites its layer.
            array = self._declare("local", "values", np.zeros(len(values)))
            read = [Cell(array, at) for at in range(len(values))]
        self._write([_Line(target, *part) for target, part in zip(read, parts, strict=True)])
        return read[0]

    def _is_activation(self, value: Value) -> bool:
        """Whether this reads only one output of a layer, which nothing else reads."""
        if not isinstance(value, Term) or self._uses[value] != 1 or len(set(value.operands)) != 1:
            return False
        read = value.operands[0]
        return isinstance(read, Term) and isinstance(read.stage, Layer) and self._uses[read] == len(value.operands)

    def _write(self, lines: list[_Line]) -> None:
        for run in _runs(lines):
            if len(run) < _SHORTEST_LOOP:
                self._lines += [
                    f"{_single(each.target)} = {each.formula.format(*map(_single, each.operands))}" for each in run
                ]
                continue
            columns = zip(*([each.target, *each.operands] for each in run), strict=True)
            target, *operands = map(self._at_i, columns)
            self._lines += [f"for i in range({len(run)}):", f"    {target} = {run[0].formula.format(*operands)}"]

    def _at_i(self, column: Sequence[Any]) -> str:
        if len(set(column)) == 1:
            return _single(column[0])
        if isinstance(first := column[0], Cell):
            return f"{first.array}[{plus('i', first.index)}]"
        values = np.clip([each.value for each in column], -LARGEST, LARGEST)
        return f"{self._declare('constant', first.name.rpartition('.')[2], values)}[i]"

    def _declare(self, kind: Literal["constant", "local"], stem: str, values: Any) -> str:
        """Each name ends in a number, and so is no keyword. Equal constants share one."""
        new, stem = variable(kind, values), identifiers([stem])[0].lower()
        stem = stem if stem[0].isalpha() else "constant"
        for name, other in self.variables.items() if kind == "constant" else ():
            if other.kind == kind and np.array_equal(other.values, new.values):
                return name
        self._numbers[stem] += 1
        self.variables[name := f"{stem}_{self._numbers[stem]}"] = new
        return name


def _single(operand: Number | Cell) -> str:
    if isinstance(operand, Cell):
        return f"{operand.array}[{operand.index}]"
    return repr(float(np.clip(operand.value, -LARGEST, LARGEST)))


def _runs(lines: list[_Line]) -> Iterator[list[_Line]]:
    """Neighbours that one loop can compute: each of their cells stays the same, or moves on by one."""
    run, pattern = list[_Line](), None
    for line in lines:
        steps = _steps(run[-1], line) if run else None
        if run and (steps is None or (len(run) > 1 and steps != pattern)):
            yield run
            run = []
        run, pattern = [*run, line], steps
    if run:
        yield run


def _steps(before: _Line, line: _Line) -> list[int] | None:
    if before.formula != line.formula:
        return None
    steps = []
    for one, other in zip([before.target, *before.operands], [line.target, *line.operands], strict=True):
        if isinstance(one, Cell) and isinstance(other, Cell) and one.array == other.array:
            steps.append(other.index - one.index)
        elif not (isinstance(one, Number) and isinstance(other, Number)):
            return None
    return steps if set(steps) <= {0, 1} else None
