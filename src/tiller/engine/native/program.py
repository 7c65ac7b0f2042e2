"""A compiled recording: tables of C functions and their arguments, with the calls left to torch between them."""

import ctypes
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiller.engine.native.codegen import Word, function_of, number_word, product_words, source_of
from tiller.engine.native.compiler import Compiler
from tiller.engine.native.instructions import Instruction, Loop, Product
from tiller.engine.native.lowering import lower
from tiller.engine.native.passes import fused, without_dead_code
from tiller.engine.native.planning import plan
from tiller.engine.recording import Call, Recording, View, flattened

aten = torch.ops.aten
_WIDE = 2**23  # Multiplications in a product. From here on, the cost of calling torch is small beside it.
_WRITING_IN_PLACE = {each.default: each.out for each in (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)}


class NativeProgram:
    def __init__(self, recording: Recording, compiler: Compiler) -> None:
        build = lower(recording, _is_for_torch)
        outputs = {view.buffer for view in recording.outputs}
        kept = outputs | recording.external.keys()
        self.instructions = without_dead_code(fused(without_dead_code(build.instructions, kept), kept), kept)

        self.sizes = build.sizes
        self._external, self._runtime = recording.external, compiler.runtime
        self._starts, size = plan(self.instructions, build.sizes, recording.external, outputs)
        self._memory = torch.empty(size, dtype=torch.uint8, device="cpu")
        self._scratch = torch.empty(self._runtime.tiller_scratch_bytes(), dtype=torch.uint8, device="cpu")
        self._addresses = {buffer: self._memory.data_ptr() + start for buffer, start in self._starts.items()}
        self._addresses |= {buffer: tensor.data_ptr() for buffer, tensor in recording.external.items()}
        self.outputs = [self._tensor(view) for view in recording.outputs]

        loops = {id(each): function_of(each) for each in self.instructions if isinstance(each, Loop)}
        bodies = list(dict.fromkeys(body for body, _ in loops.values()))
        self._library = compiler.loops(source_of(bodies))
        addresses = {body: _address_of(self._library[f"loop{i}"]) for i, body in enumerate(bodies)}
        self._functions = {key: (addresses[body], words) for key, (body, words) in loops.items()}
        multiply = _address_of(self._runtime.tiller_product)
        self._functions |= {
            id(each): (multiply, [*product_words(each), self._scratch.data_ptr()])
            for each in self.instructions
            if isinstance(each, Product)
        }
        self._steps = self.steps_for(self.instructions)

    def run(self) -> None:
        for step in self._steps:
            step()

    def steps_for(self, instructions: Iterable[Instruction]) -> list[Callable[[], object]]:
        """Functions that run these of the program's instructions."""
        steps: list[Callable[[], object]] = []
        for in_torch, group in itertools.groupby(instructions, lambda each: isinstance(each, Call)):
            run: list[Any] = list(group)
            steps += map(self._torch_step, run) if in_torch else [self._native_step(run)]
        return steps

    def _native_step(self, instructions: list[Loop | Product]) -> Callable[[], None]:
        words: list[int] = []
        for each in instructions:
            function, given = self._functions[id(each)]
            words += [function, len(given), *map(self._word, given)]
        table, run = np.array(words, np.int64), self._runtime.tiller_run
        start = table.ctypes.data

        def step() -> None:
            if run(start, start + table.nbytes):
                raise IndexError("An index is outside the tensor that it picks from.")

        return step

    def _torch_step(self, call: Call) -> Callable[[], object]:
        arguments, keywords = call.bind(self._tensor)
        given = {view.buffer for view in call.reads}
        targets = [self._tensor(view) if view and view.buffer not in given else None for view in call.results]
        if call.function in _WRITING_IN_PLACE:
            return functools.partial(_WRITING_IN_PLACE[call.function], *arguments, **keywords, out=targets[0])
        function = functools.partial(call.function, *arguments, **keywords)
        if all(target is None for target in targets):
            return function

        def step() -> None:
            for target, result in zip(targets, flattened(function()), strict=True):
                if target is not None:
                    target.copy_(result)

        return step

    def _tensor(self, view: View) -> Tensor:
        if view.buffer in self._external:
            return view.on(self._external[view.buffer].untyped_storage())
        return view.on(self._memory.untyped_storage(), self._starts[view.buffer])

    def _word(self, word: Word) -> int:
        if isinstance(word, View):
            return self._addresses[word.buffer] + word.offset * word.dtype.itemsize
        return number_word(word)


def _is_for_torch(multiplications: int) -> bool:
    """Torch's libraries use every thread, and are tuned for Intel's and Apple's processors but not for AMD's.

    The choice never follows from a timing, so that one machine always gives one result.
    """
    return multiplications >= _WIDE and (torch.get_num_threads() > 1 or not _is_amd())


@functools.cache
def _is_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")


def _address_of(function: Any) -> int:
    return int(ctypes.cast(function, ctypes.c_void_p).value or 0)
