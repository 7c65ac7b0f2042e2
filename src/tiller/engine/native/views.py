"""Views of a view, as torch's own methods would give them."""

import functools
import math
from collections.abc import Collection, Sequence

from tiller.engine.recording import View

Shape = tuple[int, ...]


def numel(view: View) -> int:
    return math.prod(view.shape)


@functools.cache
def packed_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_packed(view: View) -> bool:
    pairs = zip(view.shape, view.strides, packed_strides(view.shape), strict=True)
    return all(size == 1 or stride == packed for size, stride, packed in pairs)


def laid_out(view: View, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> View:
    return View(view.buffer, view.dtype, tuple(shape), tuple(strides), view.offset + shift)


def expand(view: View, shape: Shape) -> View:
    if view.shape == shape:
        return view
    own = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
    return laid_out(view, shape, [0] * (len(shape) - len(own)) + own)


def narrow(view: View, axis: int, start: int, length: int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[axis], strides[axis] = length, strides[axis] * step
    return laid_out(view, shape, strides, start * view.strides[axis])


def squeeze(view: View, axes: Collection[int]) -> View:
    kept = [axis for axis in range(len(view.shape)) if axis not in axes]
    return laid_out(view, [view.shape[axis] for axis in kept], [view.strides[axis] for axis in kept])


def select(view: View, axis: int, index: int) -> View:
    return squeeze(narrow(view, axis, index, 1), [axis % len(view.shape)])


def unsqueeze(view: View, axes: Collection[int]) -> View:
    """With new axes at these places of the result."""
    shape, strides = list(view.shape), list(view.strides)
    for axis in sorted(axes):
        shape.insert(axis, 1)
        strides.insert(axis, 0)
    return laid_out(view, shape, strides)


def transpose(view: View) -> View:
    (*shape, rows, columns), (*strides, down, across) = view.shape, view.strides
    return laid_out(view, [*shape, columns, rows], [*strides, across, down])


def broadcast_shape(views: Sequence[View]) -> Shape:
    rank = max(len(view.shape) for view in views)
    return tuple(map(max, zip(*((1,) * (rank - len(view.shape)) + view.shape for view in views), strict=True)))
