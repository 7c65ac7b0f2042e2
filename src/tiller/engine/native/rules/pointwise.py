"""Operators that work element by element. Each formula is C, in the names that torch gives the arguments."""

import functools
import re
from typing import Any

import torch

from tiller.engine.native.builder import RULES, Arguments, Builder, require, rule
from tiller.engine.native.instructions import GATE, RELU
from tiller.engine.recording import View

_ANY_TYPE = {
    "add": "self + alpha * other",
    "sub": "self - alpha * other",
    "rsub": "other - alpha * self",
    "mul": "self * other",
    "neg": "-self",
    "abs": "Abs(self)",
    "addcmul": "self + value * tensor1 * tensor2",
    "maximum": "Max(self, other)",
    "minimum": "Min(self, other)",
    "clamp_min": "Max(self, min)",
    "clamp_max": "Min(self, max)",
    "relu": RELU,
    "where": "condition != 0 ? self : other",
    "masked_fill": "mask != 0 ? value : self",
    "bitwise_and": "self & other",
    "bitwise_or": "self | other",
    "bitwise_xor": "self ^ other",
    "clone": "self",
    "_to_copy": "self",
    "copy": "src",
    "fill": "value",
    "scalar_tensor": "s",
    **dict.fromkeys(("sign", "sgn"), "(self > 0 ? (T)1 : 0) - (self < 0 ? (T)1 : 0)"),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
}
_NORMAL_CDF = "(1 + Erf(self * (T)0.7071067811865476)) / 2"
_FLOATING = {
    "div": "self / other",
    "reciprocal": "1 / self",
    "addcdiv": "self + value * tensor1 / tensor2",
    "lerp": "Abs(weight) < 0.5f ? self + weight * (end - self) : end - (end - self) * (1 - weight)",
    "rsqrt": "1 / Sqrt(self)",
    "atanh": "(Log1p(self) - Log1p(-self)) / 2",
    "tanh_backward": "grad_output * (1 - output * output)",
    "sigmoid_backward": "grad_output * (1 - output) * output",
    "silu": "self * Sigmoid(self)",
    "silu_backward": "grad_output * Sigmoid(self) * (1 + self * (1 - Sigmoid(self)))",
    "gelu": f"self * ({_NORMAL_CDF})",
    "gelu_backward": f"grad_output * ({_NORMAL_CDF} + self * Exp(-self * self / 2) * (T)0.3989422804014327)",
    "softplus": "self * beta > threshold ? self : Log1p(Exp(self * beta)) / beta",
    "softplus_backward": "self * beta > threshold ? grad_output : grad_output * Sigmoid(self * beta)",
    "log_sigmoid_forward": "Min(self, (T)0) - Log1p(Exp(-Abs(self)))",
    "log_sigmoid_backward": "grad_output * Sigmoid(-self)",
    "leaky_relu": "self > 0 ? self : self * negative_slope",
    "leaky_relu_backward": "self > 0 ? grad_output : grad_output * negative_slope",
    "softshrink": "self > lambd ? self - lambd : self < -lambd ? self + lambd : self * 0",
    "softshrink_backward": "Abs(self) > lambd ? grad_output : 0",
    **{
        name: f"{name.capitalize()}(self)"
        for name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "ceil")
    },
    "round": "Round(self)",
}
_PREDICATES = {
    "eq": "self == other",
    "ne": "self != other",
    "lt": "self < other",
    "le": "self <= other",
    "gt": "self > other",
    "ge": "self >= other",
    "isnan": "self != self",
    "logical_not": "self == 0",
    "logical_and": "(self != 0) & (other != 0)",
    "logical_or": "(self != 0) | (other != 0)",
}
_POWERS = {0: "1", 1: "self", 2: "self * self", 3: "self * self * self", 0.5: "Sqrt(self)", -1: "1 / self"}
_POWERS |= {-0.5: "1 / Sqrt(self)", -2: "1 / (self * self)"}
# The operators on lists name their arguments otherwise.
_ON_LISTS = {
    "add": ("self", "other", "alpha"),
    "sub": ("self", "other", "alpha"),
    "mul": ("self", "other"),
    "div": ("self", "other"),
    "lerp": ("self", "end", "weight"),
    "addcmul": ("self", "tensor1", "tensor2", "value"),
    "copy": ("self", "src"),
    "sqrt": ("self",),
    "zero": ("self",),
}


def arithmetic(formula: str, build: Builder, given: Arguments, results: list[Any], *, floating: bool = False) -> None:
    require(not given.get("rounding_mode") and given.get("approximate", "none") == "none" and "decimals" not in given)
    out, sources = results[0], {name: given[name] for name in _names_in(formula) if name in given}
    tensors = [source.dtype for source in sources.values() if isinstance(source, View) and source.shape]
    dtype = functools.reduce(torch.promote_types, tensors, out.dtype)
    require(dtype.is_floating_point or not floating)
    build.assign(out, formula, dtype, **sources)


def _predicate(formula: str, build: Builder, given: Arguments, results: list[Any]) -> None:
    sources = {name: given[name] for name in _names_in(formula) if name in given}
    kinds: list[Any] = [(x.dtype, bool(x.shape)) if isinstance(x, View) else type(x) for x in sources.values()]
    dtype = _common_dtype(kinds[0], kinds[-1])
    require(dtype != torch.bfloat16 or not any(isinstance(each, float) for each in sources.values()))
    out = results[0]
    build.copy(out, build.assign(build.temporary(out.shape, torch.bool), formula, dtype, **sources))


def _on_lists(name: str, build: Builder, given: Arguments, results: list[Any]) -> None:
    named = {"alpha": 1} | dict(zip(_ON_LISTS[name], given.values(), strict=False))
    require(not isinstance(named.get("value"), View))  # That would be a tensor with a value for each of the list.
    for at, out in enumerate(results if results[0] else given["self"]):
        own = {key: value[at] if isinstance(value, list) else value for key, value in named.items()}
        RULES[name](build, own, [out])


@rule("clamp")
def _clamp(build: Builder, given: Arguments, results: list[Any]) -> None:
    above = "self" if given["min"] is None else "Max(self, min)"
    arithmetic(above if given["max"] is None else f"Min({above}, max)", build, given, results)


@rule("pow")
def _pow(build: Builder, given: Arguments, results: list[Any]) -> None:
    arithmetic(_POWERS.get(given["exponent"], "Pow(self, exponent)"), build, given, results, floating=True)


@rule("threshold_backward")
def _threshold_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(given["threshold"] == 0)
    arithmetic(GATE, build, given, results)


@rule("bitwise_not")
def _bitwise_not(build: Builder, given: Arguments, results: list[Any]) -> None:
    arithmetic("self ^ 1" if results[0].dtype == torch.bool else "~self", build, given, results)


@rule("nan_to_num")
def _nan_to_num(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(results[0].dtype.is_floating_point)
    limits = torch.finfo(results[0].dtype)
    usual = {"nan": 0.0, "posinf": limits.max, "neginf": limits.min}
    given = given | {name: value for name, value in usual.items() if given[name] is None}
    formula = "self != self ? nan : self == INFINITY ? posinf : self == -INFINITY ? neginf : self"
    arithmetic(formula, build, given, results)


@rule("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
def _empty(build: Builder, given: Arguments, results: list[Any]) -> None:
    """Its buffer is all that there is to it."""


@functools.cache
def _names_in(formula: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\b[a-z]\w*", formula)))


@functools.cache
def _common_dtype(*kinds: Any) -> torch.dtype:
    examples = [kind() if isinstance(kind, type) else torch.empty([1] * kind[1], dtype=kind[0]) for kind in kinds]
    return torch.result_type(*examples)


RULES.update({name: functools.partial(arithmetic, formula) for name, formula in _ANY_TYPE.items()})
RULES.update({name: functools.partial(arithmetic, formula, floating=True) for name, formula in _FLOATING.items()})
RULES.update({name: functools.partial(_predicate, formula) for name, formula in _PREDICATES.items()})
RULES.update({f"_foreach_{name}": functools.partial(_on_lists, name) for name in _ON_LISTS})
