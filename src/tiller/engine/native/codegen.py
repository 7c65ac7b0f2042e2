"""Writes a loop as a C function.

Addresses, numbers and the outermost length are arguments, so loops of one form share a function however often they
occur, and runs that differ only in such settings share a build.
"""

import struct
from collections.abc import Iterable

import torch

from tiller.engine.native.instructions import POSITION, Assignment, Loop, Operand, Product
from tiller.engine.native.views import Shape
from tiller.engine.recording import View

STORED_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "uint16_t",
    torch.int64: "int64_t",
    torch.int32: "int32_t",
    torch.int16: "int16_t",
    torch.int8: "int8_t",
    torch.uint8: "uint8_t",
    torch.bool: "uint8_t",
}
_TYPES = STORED_TYPES | {torch.bfloat16: "float", torch.bool: "int32_t"}
_SHORTEST_ROW = 8

Word = View | float
"""An argument of a function: the address of a view, or a number."""


def function_of(loop: Loop) -> tuple[str, list[Word]]:
    """The body of a function of `const int64_t *words`, and those words."""
    writer = _Writer(_with_long_rows(loop))
    return writer.body(), writer.words


def source_of(bodies: Iterable[str]) -> str:
    """The functions loop0, loop1 and so on."""
    return "".join(f"\nint loop{i}(const int64_t *words) {{\n{body}\n}}\n" for i, body in enumerate(bodies))


def product_words(product: Product) -> list[Word]:
    """The arguments of the runtime's `tiller_product`, but for its last, the address of its scratch memory."""
    words: list[Word] = [*product.out.shape, product.left.shape[-1], ("plain", "relu", "gate").index(product.finish)]
    for view in (product.out, product.left, product.right, product.bias, product.gate):
        words += [view, *view.strides] if view else [0] * 4
    return words


def number_word(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0] if isinstance(number, float) else number)


def _with_long_rows(loop: Loop) -> Loop:
    """If the innermost axis is too short for a vector, the longest one takes its place."""
    shape = loop.shape
    if not shape or shape[-1] >= _SHORTEST_ROW or max(shape) < 2 * _SHORTEST_ROW:
        return loop
    longest = shape.index(max(shape))

    def moved(values: Shape) -> Shape:
        return (*values[:longest], *values[longest + 1 :], values[longest])

    return Loop(moved(shape), [each.rearranged(moved(shape), moved) for each in loop.assignments])


def _converted(text: str, source: torch.dtype, target: torch.dtype) -> str:
    if source == target:
        return text
    if target == torch.bool:
        return f"({text} != 0)"
    if target == torch.bfloat16:
        return f"to_bfloat16({text})"
    if source.is_floating_point and not target.is_floating_point:
        text = f"to_integer({text})"
    return f"({_TYPES[target]}){text}"


class _Writer:
    def __init__(self, loop: Loop) -> None:
        self._shape = loop.shape or (1,)
        self.words: list[Word] = [self._shape[0]]
        self._pointers: dict[View, str] = {}
        self._values: dict[View, str] = {}
        self._count = 0
        # The lines before all loops, before the innermost, within it, at its end, and after it.
        self._top, self._before, self._inner, self._stores, self._after = (list[str]() for _ in range(5))
        self._clauses: list[str] = []
        self._is_parallel = len(loop.shape) > 0
        for assignment in loop.assignments:
            self._assign(assignment)

    def body(self) -> str:
        *outer, inner = (self._for(axis) for axis in range(len(self._shape)))
        pragma = [" ".join(["#pragma omp simd", *self._clauses])] if self._is_parallel else []
        start = f"{inner} {{" if self._shape != (1,) else "{"
        nest = [
            " ".join([*outer, "{"]),
            *self._before,
            *pragma,
            start,
            *self._inner,
            *self._stores,
            "}",
            *self._after,
            "}",
        ]
        return "\n".join(["int fault = 0;", "const int64_t length = words[0];", *self._top, *nest, "return fault;"])

    def _assign(self, assignment: Assignment) -> None:
        out, dtype = assignment.out, assignment.dtype
        bindings = " ".join([self._bind(operand) for operand in assignment.operands])
        value, place = self._name(), self._name()
        result = f"({assignment.formula}) != 0" if dtype == torch.bool else assignment.formula
        index = f" {place} = {assignment.place};" if assignment.place else ""
        self._inner.append(f"{_TYPES[dtype]} {value};" + (f" int64_t {place};" if index else ""))
        self._inner.append(f"{{ typedef {_TYPES[dtype]} T; {bindings} {value} = {result};{index} }}")
        if dtype != out.dtype:
            value = self._define(self._inner, out.dtype, _converted(value, dtype, out.dtype))
        if assignment.place:
            self._is_parallel = False  # Two turns may pick one element.
            element = f"{self._pointer(out)}[{self._offset(out)} + {place}]"
            self._stores.append(f"{element} {'+=' if assignment.combine else '='} {value};")
        elif assignment.combine:
            self._accumulate(assignment, value)
        else:
            self._values[out] = value
            if assignment.is_stored:
                stored = f"bits_of({value}) >> 16" if out.dtype == torch.bfloat16 else value
                self._stores.append(f"{self._element(out)} = {stored};")

    def _accumulate(self, assignment: Assignment, value: str) -> None:
        out, combine = assignment.out, assignment.combine
        element, identity = self._element(out), _identity(assignment)
        kept = [self._for(axis) for axis, stride in enumerate(out.strides) if stride]
        self._top.append(" ".join([*kept, f"{element} = {identity};"]))
        joined = "{} + {}" if combine == "sum" else f"{str(combine).title()}({{}}, {{}})"
        if out.strides[-1]:
            self._stores.append(f"{element} = {joined.format(element, value)};")
            return
        total = self._name()
        self._before.append(f"{_TYPES[out.dtype]} {total} = {identity};")
        self._clauses.append(f"reduction({'+' if combine == 'sum' else combine}:{total})")
        if combine == "sum":
            self._inner.append(f"{total} += {value};")
        else:
            self._inner.append(f"{total} = {value} {'>' if combine == 'max' else '<'} {total} ? {value} : {total};")
        if combine != "sum" and out.dtype.is_floating_point:  # OpenMP's own reduction would pass over a NaN.
            self._before.append(f"int32_t {total}_nan = 0;")
            self._clauses.append(f"reduction(|:{total}_nan)")
            self._inner.append(f"{total}_nan |= {value} != {value};")
            self._after.append(f"if ({total}_nan) {total} = NAN;")
        self._after.append(f"{element} = {joined.format(element, total)};")

    def _bind(self, operand: Operand) -> str:
        name, source, dtype, is_address = operand
        if not isinstance(source, View):
            word, kind = self._word(source), torch.float64 if isinstance(source, float) else torch.int64
            number = f"double_of({word})" if isinstance(source, float) else word
            return f"const {_TYPES[dtype]} {name} = {self._define(self._top, dtype, _converted(number, kind, dtype))};"
        if is_address:
            self._is_parallel = False  # Checking an index sets `fault`.
            return f"const {STORED_TYPES[dtype]} *{name} = &{self._element(source)};"
        return f"const {_TYPES[dtype]} {name} = {_converted(self._load(source), source.dtype, dtype)};"

    def _load(self, view: View) -> str:
        if view.buffer == POSITION:
            return f"({self._offset(view)})"
        if view not in self._values:
            element = self._element(view)
            loaded = f"float_of((uint32_t){element} << 16)" if view.dtype == torch.bfloat16 else element
            lines = self._inner if view.strides and view.strides[-1] else self._before
            self._values[view] = self._define(lines, view.dtype, loaded)
        return self._values[view]

    def _element(self, view: View) -> str:
        return f"{self._pointer(view)}[{self._offset(view)}]"

    def _pointer(self, view: View) -> str:
        if view not in self._pointers:
            kind, name = STORED_TYPES[view.dtype], self._pointers.setdefault(view, self._name())
            self._top.append(f"{kind} *const {name} = ({kind} *)(intptr_t){self._word(view)};")
        return self._pointers[view]

    def _offset(self, view: View) -> str:
        return " + ".join([f"i{axis} * {stride}" for axis, stride in enumerate(view.strides) if stride]) or "0"

    def _for(self, axis: int) -> str:
        return f"for (int64_t i{axis} = 0; i{axis} < {self._shape[axis] if axis else 'length'}; i{axis}++)"

    def _define(self, lines: list[str], dtype: torch.dtype, text: str) -> str:
        lines.append(f"const {_TYPES[dtype]} {(name := self._name())} = {text};")
        return name

    def _word(self, word: Word) -> str:
        self.words.append(word)
        return f"words[{len(self.words) - 1}]"

    def _name(self) -> str:
        self._count += 1
        return f"v{self._count}"


def _identity(assignment: Assignment) -> str:
    dtype, is_max = assignment.out.dtype, assignment.combine == "max"
    if assignment.combine == "sum":
        return "0"
    if dtype.is_floating_point:
        return "-INFINITY" if is_max else "INFINITY"
    if dtype in (torch.bool, torch.uint8):
        return "0" if is_max else "1" if dtype == torch.bool else "UINT8_MAX"
    return f"INT{8 * dtype.itemsize}_{'MIN' if is_max else 'MAX'}"
