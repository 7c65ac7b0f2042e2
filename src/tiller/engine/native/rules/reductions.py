"""Operators that sum or compare along axes."""

import functools
import math
from typing import Any

import torch

from tiller.engine.native import views
from tiller.engine.native.builder import RULES, Arguments, Builder, position, require, rule
from tiller.engine.native.instructions import Combine, Operand
from tiller.engine.recording import View


def _axes(source: View, dim: Any) -> list[int]:
    rank = len(source.shape)
    chosen = [dim] if isinstance(dim, int) else dim or range(rank)
    return sorted(axis % rank for axis in chosen) if rank else []


def _with_axes(out: View, source: View, axes: list[int]) -> View:
    """A result with the reduced axes kept, whether or not the operator keeps them."""
    return out if len(out.shape) == len(source.shape) else views.unsqueeze(out, axes)


def _mean(build: Builder, source: View, axes: list[int], dtype: torch.dtype | None = None) -> View:
    count = math.prod(source.shape[axis] for axis in axes)
    return build.compute("total / count", total=build.reduce("sum", source, axes, dtype), count=count)


def _reduction(combine: Combine, build: Builder, given: Arguments, results: list[Any]) -> None:
    """`any` and `all` are the largest and the least of the values as booleans."""
    require("other" not in given and (given.get("dim") != [] or results[0].dtype != torch.bool))
    source, out = given["self"], results[0]
    axes = _axes(source, given.get("dim"))
    best = build.reduce(combine, source, axes, out.dtype)
    build.copy(_with_axes(out, source, axes), best)
    if len(results) == 2:
        _first_place_of(best, build, source, axes, results[1])


def _truth(combine: Combine, build: Builder, given: Arguments, results: list[Any]) -> None:
    require(results[0].dtype == torch.bool)
    _reduction(combine, build, given, results)


def _arg_reduction(combine: Combine, build: Builder, given: Arguments, results: list[Any]) -> None:
    axes = _axes(given["self"], given["dim"])
    _first_place_of(build.reduce(combine, given["self"], axes), build, given["self"], axes, results[0])


def _first_place_of(best: View, build: Builder, source: View, axes: list[int], out: View) -> None:
    require(len(axes) == 1)
    places = build.temporary(source.shape, torch.int32)
    compared = [Operand("x", source, best.dtype), Operand("best", best, best.dtype)]
    place = Operand("place", position(source.shape, axes[0]), torch.int32)
    build.emit(places, "(x == best) | (x != x) ? place : INT32_MAX", torch.int32, [*compared, place])
    build.copy(_with_axes(out, source, axes), build.reduce("min", places, axes))


@rule("mean")
def _mean_rule(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, axes = given["self"], _axes(given["self"], given.get("dim"))
    build.copy(_with_axes(results[0], source, axes), _mean(build, source, axes, results[0].dtype))


def _spread(formula: str, build: Builder, given: Arguments, results: list[Any]) -> None:
    require("correction" in given)
    source, axes = given["self"], _axes(given["self"], given["dim"])
    rough = _mean(build, source, axes)
    # A second pass takes out the rounding of the first, so that a constant has no variance.
    rest = _mean(build, build.compute("x - rough", x=source, rough=rough), axes)
    mean = build.compute("Abs(rough) < INFINITY ? rough + rest : rough", rough=rough, rest=rest)
    total = build.reduce("sum", build.compute("(x - mean) * (x - mean)", x=source, mean=mean), axes)
    count = math.prod(source.shape[axis] for axis in axes) - (1 if given["correction"] is None else given["correction"])
    build.assign(_with_axes(results[0], source, axes), formula, total=total, count=max(count, 0))
    if len(results) == 2:
        build.copy(_with_axes(results[1], source, axes), mean)


@rule("linalg_vector_norm")
def _norm(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(given["ord"] == 2 and given["dtype"] is None)
    source, axes = given["self"], _axes(given["self"], given.get("dim"))
    total = build.reduce("sum", build.compute("x * x", x=source), axes)
    build.assign(_with_axes(results[0], source, axes), "Sqrt(total)", total=total)


@rule("_foreach_norm")
def _norms(build: Builder, given: Arguments, results: list[Any]) -> None:
    for source, out in zip(given["self"], results, strict=True):
        _norm(build, given | {"self": source}, [out])


def _exponentials(build: Builder, source: View, axes: list[int], top: View) -> tuple[View, View]:
    powers = build.compute("Exp(x - top)", x=source, top=top)
    return powers, build.reduce("sum", powers, axes)


@rule("_softmax")
def _softmax(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, axes = given["self"], _axes(given["self"], given["dim"])
    powers, total = _exponentials(build, source, axes, build.reduce("max", source, axes))
    build.assign(results[0], "power * share", power=powers, share=build.compute("1 / total", total=total))


@rule("_log_softmax")
def _log_softmax(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, axes = given["self"], _axes(given["self"], given["dim"])
    top = build.reduce("max", source, axes)
    level = build.compute("Log(total)", total=_exponentials(build, source, axes, top)[1])
    build.assign(results[0], "x - top - level", x=source, top=top, level=level)


@rule("logsumexp")
def _logsumexp(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, axes = given["self"], _axes(given["self"], given["dim"])
    require(source.dtype.is_floating_point)
    top = build.compute("Abs(top) == INFINITY ? 0 : top", top=build.reduce("max", source, axes))
    total = _exponentials(build, source, axes, top)[1]
    build.assign(_with_axes(results[0], source, axes), "Log(total) + top", total=total, top=top)


@rule("_softmax_backward_data")
def _softmax_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    grad, output = given["grad_output"], given["output"]
    total = build.reduce("sum", build.compute("grad * y", grad=grad, y=output), _axes(grad, given["dim"]))
    build.assign(results[0], "y * (grad - total)", y=output, grad=grad, total=total)


@rule("_log_softmax_backward_data")
def _log_softmax_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    grad = given["grad_output"]
    total = build.reduce("sum", grad, _axes(grad, given["dim"]))
    build.assign(results[0], "grad - Exp(y) * total", grad=grad, y=given["output"], total=total)


def _normalised_axes(given: Arguments) -> list[int]:
    rank = len(given["input"].shape)
    return list(range(rank - len(given["normalized_shape"]), rank))


@rule("native_layer_norm")
def _layer_norm(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, axes, (out, mean, scale) = given["input"], _normalised_axes(given), results
    require(source.dtype != torch.bfloat16)
    build.copy(mean, _mean(build, source, axes))
    variance = _mean(build, build.compute("(x - mean) * (x - mean)", x=source, mean=mean), axes)
    build.assign(scale, "1 / Sqrt(variance + eps)", variance=variance, eps=given["eps"])
    weight, bias = given["weight"] or 1, given["bias"] or 0
    build.assign(out, "(x - mean) * scale * weight + bias", x=source, mean=mean, scale=scale, weight=weight, bias=bias)


@rule("native_layer_norm_backward")
def _layer_norm_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    grad, axes, (to_input, to_weight, to_bias) = given["grad_out"], _normalised_axes(given), results
    require(grad.dtype != torch.bfloat16)
    normal = {"x": given["input"], "mean": given["mean"], "scale": given["rstd"]}
    weight, others = given["weight"] or 1, list(range(axes[0]))
    # One loop makes both tensors and all four sums. The last loop works out again what it needs, and so stores less.
    along = build.compute("grad * ((x - mean) * scale)", grad=grad, **normal)
    for out, source in ((to_weight, along), (to_bias, grad)):
        if out:
            build.copy(views.unsqueeze(out, others), build.reduce("sum", source, others))
    if to_input:
        weighted = [build.compute("x * weight", x=each, weight=weight) for each in (grad, along)]
        shift, slope = (build.reduce("sum", each, axes) for each in weighted)
        sums = {"shift": shift, "slope": slope, "share": 1 / math.prod(given["normalized_shape"])}
        formula = "scale * (grad * weight - share * (shift + (x - mean) * scale * slope))"
        build.assign(to_input, formula, grad=grad, weight=weight, **sums, **normal)


_COMBINES: dict[str, Combine] = {"sum": "sum", "amax": "max", "amin": "min", "max": "max", "min": "min"}
RULES.update({name: functools.partial(_reduction, combine) for name, combine in _COMBINES.items()})
RULES.update(any=functools.partial(_truth, "max"))
RULES.update(dict.fromkeys(("all", "_is_all_true"), functools.partial(_truth, "min")))
RULES.update(argmax=functools.partial(_arg_reduction, "max"), argmin=functools.partial(_arg_reduction, "min"))
RULES.update(dict.fromkeys(("var", "var_mean"), functools.partial(_spread, "total / count")))
RULES.update(dict.fromkeys(("std", "std_mean"), functools.partial(_spread, "Sqrt(total / count)")))
