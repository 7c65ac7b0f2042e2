"""Runs a policy once, and follows each of torch's operators to find the formula of every number that it gives.

Values are kept by storage, so views and in-place operators need no rules. Whatever does not depend on an input is
left to torch, and becomes a constant.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from tiller.core.runtime.recording import recorder
from tiller.core.trees import Array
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
)

_MOST_PRODUCTS = 12  # A layer with no more for each output, and few outputs, reads better as formulas.
_COMPARISONS = {"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FORMULAS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "div": "({} / {})",
    "neg": "(-{})",
    "relu": "max({}, 0.0)",
    "sigmoid": "(1.0 / (1.0 + exp(-{})))",
    "silu": "({} / (1.0 + exp(-{})))",
    "maximum": "max({}, {})",
    "minimum": "min({}, {})",
    **{name: name + "({})" for name in ("abs", "erf", "exp", "log", "sqrt", "tanh")},
    **{name: f"(1.0 if {{}} {sign} {{}} else 0.0)" for name, sign in _COMPARISONS.items()},
}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_MOVING = {"cat", "stack", "clone", "index", "index_select", "gather", "repeat", "flip", "roll"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "empty_like", "new_zeros", "new_ones", "new_full", "new_empty"}


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Any:
    centred = x - x.mean(axes := list(range(-len(shape), 0)), True)
    normed = centred / ((centred * centred).mean(axes, True) + eps).sqrt()
    return normed * (1 if weight is None else weight) + (0 if bias is None else bias)


def _power(x: Tensor, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or exponent not in (2, 3):
        raise UnwritableError("raises a number to a power")
    return x * x if exponent == 2 else x * x * x


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh())
    return 0.5 * x * (1 + (x / math.sqrt(2)).erf())


_REWRITES: dict[str, Callable[..., Tensor]] = {
    "addcmul": lambda x, one, other, value=1: x + value * one * other,
    "addmm": lambda bias, x, weight: nn.functional.linear(x, weight.T) + bias,
    "all": lambda x, *axes: (x == 0).sum(*axes) == 0,
    "any": lambda x, *axes: (x != 0).sum(*axes) > 0,
    "bitwise_and": torch.minimum,
    "bitwise_not": lambda x: x == 0,
    "bitwise_or": torch.maximum,
    "clamp_max": lambda x, high: x.clamp(max=high),
    "clamp_min": lambda x, low: x.clamp(min=low),
    "copy": lambda x, source, *_: source.expand_as(x).to(x.dtype),
    "elu": lambda x, alpha=1: x.relu() + alpha * (x.clamp(max=0).exp() - 1),
    "gelu": _gelu,
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "layer_norm": _layer_norm,
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, slope * x),
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "mean": lambda x, *axes: (total := x.sum(*axes)) / (x.numel() // total.numel()),
    "mm": lambda x, weight: nn.functional.linear(x, weight.T),
    "mv": lambda matrix, x: nn.functional.linear(x, matrix),
    "one_hot": lambda x, size: (x[..., None] == torch.arange(size)).long(),
    "pow": _power,
    "reciprocal": lambda x: torch.ones_like(x) / x,
    "rsub": lambda x, other, alpha=1: torch.as_tensor(other, dtype=x.dtype) - alpha * x,
}


def trace(module: nn.Module, inputs: Sequence[tuple[Tensor, list[Cell]]]) -> list[list[Value]]:
    """The flat outputs of `module` on example inputs, each with the cells that hold its elements."""
    with torch.inference_mode():
        tracer = _Tracer({_key(tensor): name for name, tensor in module.state_dict().items()})
        examples = [tensor.clone() for tensor, _ in inputs]
        for example, (_, cells) in zip(examples, inputs, strict=True):
            tracer.assign(example, cells)
        token = recorder.set(tracer)
        try:
            with tracer:
                outputs = module(*examples)
        finally:
            recorder.reset(token)
        return [list(tracer.values(output).flat) for output in outputs]


class _Tracer(TorchDispatchMode):
    def __init__(self, names: Mapping[int, str]) -> None:
        super().__init__()
        self._names, self._is_paused = names, False
        self._storages: dict[int, tuple[Tensor, Array]] = {}
        """The tensor is kept so that its address is not used again."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if self._is_paused or name in _SHAPE_ONLY or not self._any_varies([args, kwargs]):
            return func(*args, **kwargs)
        if name.endswith("_") and hasattr(torch.ops.aten, name[:-1]):
            with self:
                result = getattr(torch.ops.aten, name[:-1])(*args, **kwargs)
            self.assign(args[0], self.values(result).copy())
            return args[0].copy_(result)
        if name in _REWRITES:
            with self:
                return _REWRITES[name](*args, **kwargs)
        if name in _FORMULAS or name in _MOVING or hasattr(self, f"_follow_{name}"):
            result = func(*args, **kwargs)
            if name in _FORMULAS:
                self.assign(result, self._elementwise(name, *args, **kwargs))
            elif name in _MOVING:
                self.assign(result, self._moved(func, *args))
            else:
                self.assign(result, getattr(self, f"_follow_{name}")(*args, **kwargs))
            return result
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if name == "_local_scalar_dense":
            raise UnwritableError("branches on a reading or on its memory")
        result = func(*args, **kwargs)
        if not all(map(self._varies, optree.tree_leaves(result))):  # Otherwise it is a view.
            raise UnwritableError(f"uses the operator '{name}'")
        return result

    def refuse(self, reason: str) -> None:
        raise UnwritableError(f"cannot be followed: {reason}")

    def call_whole(self, function: Callable[..., Any], arguments: tuple[Any, ...], *, in_place: bool) -> None:
        """An opaque function that gives nothing is a check, such as that a mask allows an action. It is left out."""
        self._is_paused = True
        if function(*arguments) is not None or in_place:
            raise UnwritableError(f"calls {function.__name__}")
        self._is_paused = False

    def values(self, given: Any) -> Array:
        """An array of `Value`s with the shape of a tensor or a number. That of a varying tensor is a view."""
        if self._varies(given):
            whole = self._storages[_key(given)][1][given.storage_offset() :]
            return _strided(whole, given)
        tensor = given if isinstance(given, Tensor) else torch.tensor(given, dtype=torch.float64)
        name = self._names.get(_key(tensor), "constant")
        return _objects([Number(float(each), name) for each in tensor.flatten().tolist()]).reshape(tensor.shape)

    def assign(self, tensor: Tensor, values: Any) -> None:
        if not tensor.numel():
            return
        if not self._varies(tensor):
            whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.element_size()], [1], 0)
            self._storages[_key(tensor)] = tensor, self.values(whole)
        self.values(tensor)[...] = _objects(np.ravel(values)).reshape(tensor.shape)

    def _varies(self, given: Any) -> bool:
        return isinstance(given, Tensor) and given.numel() > 0 and _key(given) in self._storages

    def _any_varies(self, tree: Any) -> bool:
        return any(map(self._varies, optree.tree_leaves(tree)))

    def _rows(self, *operands: Any) -> list[tuple[Value, ...]]:
        return list(zip(*(each.flat for each in np.broadcast_arrays(*map(self.values, operands))), strict=True))

    def _elementwise(self, name: str, *operands: Any, alpha: float = 1, rounding_mode: Any = None) -> list[Value]:
        if alpha != 1 or rounding_mode:
            raise UnwritableError(f"uses an option of the operator '{name}'")
        stage, rows = Stage(), self._rows(*operands * (2 if name == "silu" else 1))
        for side in (1, 0) if name in ("add", "mul") else (1,) if name in _NEUTRAL else ():
            if all(_is(row[side], _NEUTRAL[name]) for row in rows):
                return [row[1 - side] for row in rows]
            if name == "mul" and all(_is(row[side], 0) for row in rows):
                return [row[side] for row in rows]
        return [stage.add(_FORMULAS[name], *row) for row in rows]

    def _moved(self, func: Callable[..., Tensor], data: Any, *rest: Any, fill: float = 0.0) -> Array:
        """Torch itself shows where each element goes, when it is given their places in a list instead."""
        if self._any_varies(rest):
            raise UnwritableError("looks a value up by a computed index")
        pool: list[Value] = [Number(fill)]

        def places(tensor: Tensor) -> Tensor:
            pool.extend(self.values(tensor).flat)
            return torch.arange(len(pool) - tensor.numel(), len(pool)).reshape(tensor.shape)

        moved = func(optree.tree_map(places, data), *rest)
        return _objects(pool)[moved.numpy()]

    def _follow_constant_pad_nd(self, x: Tensor, widths: Sequence[int], value: float = 0.0) -> Array:
        return self._moved(torch.constant_pad_nd, x, widths, fill=value)

    def _follow__to_copy(self, x: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Any:
        """Every number is a float in the program, and a flag is 0 or 1."""
        if dtype == torch.bool and x.dtype != torch.bool:
            return self._elementwise("ne", x, 0)
        if dtype and x.is_floating_point() and not dtype.is_floating_point:
            raise UnwritableError("rounds a number to an integer")
        return self.values(x)

    def _follow_where(self, condition: Tensor, one: Any, other: Any) -> list[Value]:
        stage = Stage()
        return [
            (yes if flag.value else no)
            if isinstance(flag, Number)
            else stage.add("({} if {} != 0.0 else {})", yes, flag, no)
            for flag, yes, no in self._rows(condition, one, other)
        ]

    def _follow_clamp(self, x: Tensor, low: Any = None, high: Any = None) -> Any:
        if high is None and isinstance(low, float) and low < -1e18:  # It only keeps an infinity finite.
            return self.values(x)
        if low is None or high is None:
            return self._elementwise(*(("minimum", x, high) if low is None else ("maximum", x, low)))
        stage = Stage()
        return [stage.add("clamp({}, {}, {})", *row) for row in self._rows(x, low, high)]

    def _follow_softmax(self, x: Tensor, axis: int, dtype: Any = None) -> list[Value]:
        if axis not in (-1, x.dim() - 1):
            raise UnwritableError("uses the operator 'softmax'")
        stage = Stage()
        return [stage.add(SOFTMAX, each) for each in self.values(x).flat]

    _follow_log_softmax = _follow_softmax

    def _follow_argmax(self, x: Tensor, axis: int | None = None, keepdim: bool = False) -> list[Value]:
        choices: list[Value] = []
        for row in self._along(x, axis):
            while axis in (-1, x.dim() - 1) and all(isinstance(each, Term) and each.formula == SOFTMAX for each in row):
                row = [each.operands[0] for each in row]
            choices.append(Choice(inputs=list(row)).add())
        return choices

    def _follow_sum(self, x: Tensor, axes: Any = None, keepdim: bool = False, dtype: Any = None) -> list[Value]:
        rows = self._along(x, axes)
        return _products(rows, np.ones((1, rows.shape[1])), np.zeros(1))

    def _follow_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> list[Value]:
        if self._varies(weight) or self._varies(bias):
            raise UnwritableError("multiplies two computed matrices, as attention does")
        offsets = np.zeros(len(weight)) if bias is None else bias.detach().numpy()
        return _products(self._along(x, -1), weight.detach().numpy(), offsets)

    def _along(self, x: Tensor, axes: Any) -> Array:
        """The values as rows that each run over `axes`, or over all."""
        axes = np.atleast_1d(range(x.dim()) if axes in (None, []) else axes).tolist()
        moved = np.moveaxis(self.values(x), axes, range(-len(axes), 0))
        return moved.reshape(-1, math.prod(x.shape[axis] for axis in axes))


def _products(rows: Array, weight: Array, bias: Array) -> list[Value]:
    """`weight @ row + bias` for each row, end to end."""
    if len(weight) > _MOST_PRODUCTS or np.count_nonzero(weight, 1).max() > _MOST_PRODUCTS:
        layers = [Layer(inputs=list(row), weight=weight.copy(), bias=bias.copy()) for row in rows]
        return [layer.add() for layer in layers for _ in bias]
    stage, sums = Stage(), list[Value]()
    for row in rows:
        for factors, offset in zip(weight.tolist(), bias.tolist(), strict=True):
            parts: list[list[Value]] = [
                [each] if factor == 1 else [Number(factor, "weight"), each]
                for factor, each in zip(factors, row, strict=True)
                if factor
            ]
            parts += [[Number(offset, "bias")]] if offset or not parts else []
            formula = " + ".join(" * ".join(["{}"] * len(part)) for part in parts)
            sums.append(stage.add(f"({formula})", *(each for part in parts for each in part)))
    return sums


def _is(value: Value, number: float) -> bool:
    return isinstance(value, Number) and value.value == number


def _key(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _objects(values: Any) -> Array:
    return np.array(values, dtype=object)


def _strided(whole: Array, like: Tensor) -> Array:
    return np.lib.stride_tricks.as_strided(whole, like.shape, [each * whole.itemsize for each in like.stride()])
