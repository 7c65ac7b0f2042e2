"""Gives each temporary buffer a place in one block of memory, which it shares with those of other times."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from tiller.engine.native.instructions import POSITION, Instruction, Loop
from tiller.engine.recording import View

_LINE = 64


def plan(
    instructions: Sequence[Instruction], sizes: Sequence[int], external: Collection[int], outputs: Collection[int]
) -> tuple[dict[int, int], int]:
    """The byte at which each buffer starts, and the size of the block."""
    used = [
        dict.fromkeys(view.buffer for view in _in_memory(instruction) if view.buffer not in external)
        for instruction in instructions
    ]
    used.append(dict.fromkeys(buffer for buffer in outputs if buffer not in external))
    last_use = {buffer: at for at, buffers in enumerate(used) for buffer in buffers}
    starts, free, end = dict[int, int](), defaultdict[int, list[int]](list), 0
    for at, buffers in enumerate(used):
        for buffer in buffers:
            if buffer in starts:
                continue
            if spare := free[_padded(sizes[buffer])]:
                starts[buffer] = spare.pop()  # The latest is the likeliest to be in the cache.
            else:
                starts[buffer], end = end, end + _padded(sizes[buffer])
        for buffer in buffers:
            if last_use[buffer] == at:
                free[_padded(sizes[buffer])].append(starts[buffer])
    return starts, end


def _padded(size: int) -> int:
    """With a line to spare, so that buffers whose sizes are powers of two do not compete for the same cache sets."""
    return (size // _LINE + 1) * _LINE


def _in_memory(instruction: Instruction) -> Iterator[View]:
    if not isinstance(instruction, Loop):
        yield from instruction.reads
        yield from instruction.writes
        return
    computed = set()
    for assignment in instruction.assignments:
        yield from (view for view in assignment.views()[1:] if view not in computed and view.buffer != POSITION)
        computed.add(assignment.out)
        if assignment.is_stored:
            yield assignment.out
