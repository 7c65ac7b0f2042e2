"""Matrix products."""

from typing import Any

import torch

from tiller.engine.native import views
from tiller.engine.native.builder import Arguments, Builder, require, rule
from tiller.engine.native.instructions import Product
from tiller.engine.recording import View


def _multiply(build: Builder, out: View, left: View, right: View, bias: View | None = None) -> None:
    require(out.dtype == torch.float32 and views.is_packed(out))
    require(out.buffer not in (left.buffer, right.buffer))
    out, left, right = (views.unsqueeze(each, range(3 - len(each.shape))) for each in (out, left, right))
    require(not build.is_for_torch(views.numel(out) * left.shape[-1]))
    build.instructions.append(Product(out, left, right, bias and views.expand(bias, out.shape)))


@rule("mm", "bmm")
def _product(build: Builder, given: Arguments, results: list[Any]) -> None:
    _multiply(build, results[0], given["self"], given["mat2"])


@rule("addmm", "baddbmm")
def _product_plus(build: Builder, given: Arguments, results: list[Any]) -> None:
    out, bias, (left, right) = results[0], given["self"], list(given.values())[1:3]
    is_adjacent = out.shape[-1] == 1 or views.expand(bias, out.shape).strides[-1] == 1
    if given["alpha"] == given["beta"] == 1 and is_adjacent and bias.buffer != out.buffer:
        _multiply(build, out, left, right, bias)
        return
    _multiply(build, product := build.temporary(out.shape, out.dtype), left, right)
    bias = bias if given["beta"] else 0  # Torch does not read it then, even if it is NaN.
    build.assign(out, "beta * bias + alpha * x", beta=given["beta"], bias=bias, alpha=given["alpha"], x=product)


@rule("mv")
def _matrix_vector(build: Builder, given: Arguments, results: list[Any]) -> None:
    _multiply(build, views.unsqueeze(results[0], [1]), given["self"], views.unsqueeze(given["vec"], [1]))


@rule("dot")
def _dot(build: Builder, given: Arguments, results: list[Any]) -> None:
    total = build.reduce("sum", build.compute("x * y", x=given["self"], y=given["tensor"]), [0])
    build.copy(results[0], views.squeeze(total, [0]))
