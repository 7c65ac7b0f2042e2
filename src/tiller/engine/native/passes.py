"""Rewrites instructions so that they do less: dead code goes, and neighbours that share elements are fused."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator

import torch

from tiller.engine.native import views
from tiller.engine.native.instructions import GATE, POSITION, RELU, Assignment, Instruction, Loop, Product
from tiller.engine.native.views import Shape
from tiller.engine.recording import Call, View

_MOST_ASSIGNMENTS = 48  # Past this, a loop runs out of registers, and is less likely to occur twice.
_SHORTEST_ROW = 16  # A loop is not cut into shorter rows for the sake of fusing, since those fill no vectors.


def without_dead_code(instructions: list[Instruction], kept: Collection[int]) -> list[Instruction]:
    """Drops what neither the `kept` buffers nor an effect depend on, and stores that only their own loop reads."""
    live, remaining = set(kept), list[Instruction]()
    for instruction in reversed(instructions):
        if isinstance(instruction, Loop):
            if needed := _needed_assignments(instruction, live):
                remaining.append(Loop(instruction.shape, needed))
        elif (isinstance(instruction, Call) and instruction.has_effects) or any(
            view.buffer in live for view in instruction.writes
        ):
            remaining.append(instruction)
            live.update(view.buffer for view in instruction.reads)
    return remaining[::-1]


def _needed_assignments(loop: Loop, live: set[int]) -> list[Assignment]:
    """Adds what they read from memory to `live`."""
    needed, wanted, overwritten = list[Assignment](), set[View](), set[View]()
    for assignment in reversed(loop.assignments):
        out = assignment.out
        is_stored = out.buffer in live and out not in overwritten
        if is_stored or out in wanted:
            needed.append(assignment if is_stored else assignment._replace(is_stored=False))
            overwritten.add(out)
            wanted.discard(out)
            wanted.update(assignment.views()[1:])
    live.update(view.buffer for view in wanted)
    return needed[::-1]


def fused(instructions: list[Instruction], kept: Collection[int]) -> list[Instruction]:
    """Moves each loop up into the last instruction that it must follow, where the two can run as one."""
    readers = Counter(view.buffer for instruction in instructions for view in instruction.reads)
    result, last_read, last_written = list[Instruction](), dict[int, int](), dict[int, int]()
    for instruction in instructions:
        reads, writes = [view.buffer for view in instruction.reads], [view.buffer for view in instruction.writes]
        after = max(
            [-1, *(last_written.get(buffer, -1) for buffer in reads + writes), *(last_read.get(b, -1) for b in writes)]
        )
        joined: Instruction | None = None
        if isinstance(instruction, Loop):
            # A loop that only reads what an earlier one reads can join that too, and spare a pass over the memory.
            shared = max(
                [after, *(last_read.get(buffer, -1) for buffer in reads if instruction.assignments[0].combine)]
            )
            if (
                shared > after
                and isinstance(earlier := result[shared], Loop)
                and (joined := _join(earlier, instruction))
            ):
                after = shared
            elif after >= 0 and isinstance(earlier := result[after], Loop):
                joined = _join(earlier, instruction)
            elif after >= 0 and isinstance(earlier, Product):
                is_private = readers[earlier.out.buffer] == 1 and earlier.out.buffer not in kept
                joined = _finish(earlier, instruction, is_private=is_private)
        if joined:
            result[after] = joined
        else:
            after = len(result)
            result.append(instruction)
        last_read.update({buffer: max(after, last_read.get(buffer, -1)) for buffer in reads})
        last_written.update(dict.fromkeys(writes, after))
    return result


def _join(first: Loop, second: Loop) -> Loop | None:
    if len(first.assignments) >= _MOST_ASSIGNMENTS:
        return None
    shape = max(first.shape, second.shape, key=len)
    earlier, later = _refined(first, shape), _refined(second, shape)
    if not earlier or not later or any(each.place for each in (earlier[0], later[0])):
        return None
    new = list(_accesses(later[0]))
    buffers = {view.buffer for view, _, _ in new} - {POSITION}
    for assignment in earlier:
        for view, is_written, is_elementwise in _accesses(assignment):
            if view.buffer in buffers:
                for other, other_is_written, other_is_elementwise in new:
                    conflicts = other.buffer == view.buffer and (is_written or other_is_written)
                    if conflicts and not (other == view and is_elementwise and other_is_elementwise):
                        return None
    return Loop(shape, earlier + later)


def _accesses(assignment: Assignment) -> Iterator[tuple[View, bool, bool]]:
    """Each view, whether it is written, and whether each turn of the loop touches only its own element."""
    yield assignment.out, True, not assignment.combine
    for _, source, _, is_address in assignment.operands:
        if isinstance(source, View):
            yield source, False, not is_address


def _refined(loop: Loop, shape: Shape) -> list[Assignment]:
    """The loop's assignments with its axes split to give `shape`. There are none if that cannot be done."""
    if loop.shape == shape:
        return loop.assignments
    if shape[-1] < _SHORTEST_ROW:
        return []
    splits, rest = list[tuple[int, int]](), list(shape)
    for axis, size in enumerate(loop.shape):
        while size > 1 and rest and size % rest[0] == 0:
            size //= rest.pop(0)
            splits.append((axis, size))
        if size > 1:
            return []
    if rest:
        return []
    return [
        each.rearranged(shape, lambda strides: tuple(strides[axis] * factor for axis, factor in splits))
        for each in loop.assignments
    ]


def _finish(product: Product, loop: Loop, *, is_private: bool) -> Product | None:
    """The product with a ReLU, its gradient or a copy done while the sums are still in registers."""
    (assignment,) = loop.assignments
    out, *sources = every = assignment.views()
    if product.finish != "plain" or not sources or any(view.dtype != torch.float32 for view in every):
        return None
    whole = sources[-1]
    is_whole = (whole.buffer, whole.offset) == (product.out.buffer, product.out.offset)
    if not is_whole or views.numel(whole) != views.numel(product.out) or assignment.combine or assignment.place:
        return None
    others = [*product.reads, *sources[:-1]]
    if not (is_private or out == whole) or any(view.buffer in (out.buffer, whole.buffer) for view in others):
        return None
    if assignment.formula in (RELU, GATE) and all(view.strides == (1,) for view in every):
        out, gate = (views.laid_out(view, product.out.shape, product.out.strides) for view in (out, sources[0]))
        if assignment.formula == RELU:
            return dataclasses.replace(product, out=out, finish="relu")
        return dataclasses.replace(product, out=out, finish="gate", gate=gate)
    turned = views.transpose(product.out)
    turned = views.squeeze(turned, [axis for axis, size in enumerate(turned.shape) if size == 1])
    if assignment.formula in ("self", "src") and whole == turned and views.is_packed(out) and not product.bias:
        shape = views.transpose(product.out).shape  # Autograd turns the gradient of a transposed weight like this.
        out = views.laid_out(out, shape, views.packed_strides(shape))
        return Product(out, views.transpose(product.right), views.transpose(product.left))
    return None
