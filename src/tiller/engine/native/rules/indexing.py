"""Operators that move elements: joining, padding, gathering and scattering."""

from typing import Any

import torch

from tiller.engine.native import views
from tiller.engine.native.builder import Arguments, Builder, position, require, rule, working_dtype
from tiller.engine.native.instructions import Combine, Operand
from tiller.engine.recording import View


@rule("cat")
def _cat(build: Builder, given: Arguments, results: list[Any]) -> None:
    start, axis = 0, given["dim"]
    for part in filter(views.numel, given["tensors"]):
        build.copy(views.narrow(results[0], axis, start, part.shape[axis]), part)
        start += part.shape[axis]


@rule("stack")
def _stack(build: Builder, given: Arguments, results: list[Any]) -> None:
    for at, part in enumerate(given["tensors"]):
        build.copy(views.select(results[0], given["dim"], at), part)


@rule("select_backward")
def _select_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    out, axis = build.assign(results[0], "0"), given["dim"]
    build.copy(views.select(out, axis, given["index"] % out.shape[axis]), given["grad_output"])


@rule("slice_backward")
def _slice_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    out, axis, grad = results[0], given["dim"], given["grad_output"]
    if grad.shape != out.shape:
        build.assign(out, "0")
    start, _, step = slice(given["start"], given["end"], given["step"]).indices(out.shape[axis])
    build.copy(views.narrow(out, axis, start, grad.shape[axis], step), grad)


@rule("constant_pad_nd")
def _pad(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, inner, pads = given["self"], build.assign(results[0], "value", value=given["value"]), given["pad"]
    for back, (before, after) in enumerate(zip(pads[::2], pads[1::2], strict=True), start=1):
        kept = source.shape[-back] + min(before, 0) + min(after, 0)  # A negative pad cuts.
        require(kept > 0)
        source = views.narrow(source, -back, max(-before, 0), kept)
        inner = views.narrow(inner, -back, max(before, 0), kept)
    build.copy(inner, source)


@rule("flip")
def _flip(build: Builder, given: Arguments, results: list[Any]) -> None:
    source = given["self"]
    for axis in given["dims"] if source.shape else ():
        source = views.narrow(source, axis, source.shape[axis] - 1, source.shape[axis], -1)
    build.copy(results[0], source)


@rule("repeat")
def _repeat(build: Builder, given: Arguments, results: list[Any]) -> None:
    out, repeats = results[0], given["repeats"]
    source = views.unsqueeze(given["self"], range(len(repeats) - len(given["self"].shape)))
    shape = [each for pair in zip(repeats, source.shape, strict=True) for each in pair]
    strides = [each for size, stride in zip(source.shape, out.strides, strict=True) for each in (size * stride, stride)]
    build.copy(views.laid_out(out, shape, strides), views.unsqueeze(source, range(0, len(shape), 2)))


@rule("arange")
def _arange(build: Builder, given: Arguments, results: list[Any]) -> None:
    out, steps = results[0], {"start": given.get("start", 0), "step": given.get("step", 1)}
    dtype = torch.float64 if out.dtype.is_floating_point else torch.int64
    build.assign(out, "start + step * place", dtype, place=position(out.shape, 0), **steps)


@rule("triu")
def _triu(build: Builder, given: Arguments, results: list[Any]) -> None:
    out, dtype = results[0], working_dtype(results[0].dtype)
    places = {"row": position(out.shape, -2), "column": position(out.shape, -1), "diagonal": given["diagonal"]}
    operands = [Operand("x", given["self"], dtype), *(Operand(*each, torch.int64) for each in places.items())]
    build.emit(out, "column - row >= diagonal ? x : 0", dtype, operands)


def _place(index: View, size: int, stride: int, number: int = 0, check: str = "checked") -> tuple[str, list[Operand]]:
    """A formula for the offset that `index` picks along an axis, with its operands."""
    named: dict[str, View | int] = {f"index{number}": index, f"size{number}": size, f"stride{number}": stride}
    formula = f"{check}(index{number}, size{number}) * stride{number}"
    return formula, [Operand(name, source, torch.int64) for name, source in named.items()]


def _gather_at(build: Builder, out: View, source: View, places: list[tuple[str, list[Operand]]]) -> None:
    """`source` is broadcast to `out`, and does not move along the axes that are indexed."""
    require(out.dtype != torch.bfloat16)
    operands = [Operand("from", source, source.dtype, is_address=True), *(each for _, own in places for each in own)]
    build.emit(out, f"from[{' + '.join(formula for formula, _ in places)}]", out.dtype, operands)


def _held(view: View, axis: int, shape: views.Shape) -> View:
    """The first part of `view` that has `shape`, but staying at the start of `axis`."""
    return views.laid_out(view, shape, [0 if each == axis else stride for each, stride in enumerate(view.strides)])


def _along(index: View, axis: int, rank: int) -> View:
    require(len(index.shape) == 1 and rank)
    return views.unsqueeze(index, [each for each in range(rank) if each != axis % rank])


@rule("gather")
def _gather(build: Builder, given: Arguments, results: list[Any]) -> None:
    source, out = given["self"], results[0]
    require(source.shape and out.shape)
    axis = given["dim"] % len(source.shape)
    place = _place(given["index"], source.shape[axis], source.strides[axis])
    _gather_at(build, out, _held(source, axis, out.shape), [place])


@rule("index_select")
def _index_select(build: Builder, given: Arguments, results: list[Any]) -> None:
    _gather(build, given | {"index": _along(given["index"], given["dim"], len(given["self"].shape))}, results)


@rule("index")
def _index(build: Builder, given: Arguments, results: list[Any], check: str = "wrapped") -> None:
    source, out = given["self"], results[0]
    axes = [axis for axis, index in enumerate(given["indices"]) if index]
    require(axes == list(range(axes[0], axes[-1] + 1)))
    after = len(source.shape) - axes[-1] - 1
    places = []
    for axis in axes:
        index = given["indices"][axis]
        index = views.unsqueeze(index, range(len(index.shape), len(index.shape) + after))
        places.append(_place(index, source.shape[axis], source.strides[axis], axis, check))
    others = views.unsqueeze(views.squeeze(source, axes), range(axes[0], len(out.shape) - after))
    _gather_at(build, out, others, places)


@rule("embedding")
def _embedding(build: Builder, given: Arguments, results: list[Any]) -> None:
    _index(build, {"self": given["weight"], "indices": [given["indices"]]}, results, "checked")  # type: ignore[call-arg]


def _scatter_into(build: Builder, out: View, axis: int, index: View, source: Any, combine: Combine | None) -> None:
    require(out.shape and len(index.shape) == len(out.shape) and out.dtype not in (torch.bfloat16, torch.bool))
    axis %= len(out.shape)
    if isinstance(source, View):
        source = views.laid_out(source, index.shape, source.strides)
    formula, operands = _place(index, out.shape[axis], out.strides[axis])
    operands.append(Operand("x", source, out.dtype))
    build.emit(_held(out, axis, index.shape), "x", out.dtype, operands, combine=combine, place=formula)


def _started(build: Builder, given: Arguments, out: View) -> View:
    if out != given["self"]:
        build.copy(out, given["self"])
    return out


@rule("scatter")
def _scatter(build: Builder, given: Arguments, results: list[Any]) -> None:
    require("reduce" not in given)
    source = given.get("src", given.get("value"))
    _scatter_into(build, _started(build, given, results[0]), given["dim"], given["index"], source, None)


@rule("scatter_add")
def _scatter_add(build: Builder, given: Arguments, results: list[Any]) -> None:
    _scatter_into(build, _started(build, given, results[0]), given["dim"], given["index"], given["src"], "sum")


@rule("index_add")
def _index_add(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(given["alpha"] == 1)
    source = given["source"]
    index = views.expand(_along(given["index"], given["dim"], len(source.shape)), source.shape)
    _scatter_into(build, _started(build, given, results[0]), given["dim"], index, source, "sum")


@rule("embedding_dense_backward")
def _embedding_backward(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(given["padding_idx"] == -1 and not given["scale_grad_by_freq"] and given["indices"].shape)
    grad, out = given["grad_output"], build.assign(results[0], "0")
    leading = len(grad.shape) - 2
    index = views.expand(views.unsqueeze(given["indices"], [leading + 1]), grad.shape)
    _scatter_into(build, views.unsqueeze(out, range(leading)), leading, index, grad, "sum")
