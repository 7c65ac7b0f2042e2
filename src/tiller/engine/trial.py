"""One call, run in torch and recorded, with the state before and after it so that either can be brought back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from tiller.core import NAMESPACE, rng_state, set_rng_state
from tiller.engine import checking
from tiller.engine.counters import Counters
from tiller.engine.python_state import OPTIMIZER_STATE, differences, python_state
from tiller.engine.recorder import Recorder
from tiller.engine.recording import Program
from tiller.optim.discovery import ATOMS, find_instances


class _State(NamedTuple):
    buffers: dict[int, Tensor]
    generators: list[Tensor]
    random: dict[str, Tensor]
    counters: list[int]


class Trial:
    def __init__(self, owner: object, counters: Counters) -> None:
        self._owner, self._counters = owner, counters
        self._recorder = recorder = Recorder(counters.rates_as_tensors(), find_instances(owner, torch.Generator))
        self._before = _State(recorder.overwritten, recorder.generator_states, rng_state(), counters.values())
        self._after: _State | None = None
        self.recording = recorder.recording

    def run(self, function: Callable[..., Any], arguments: Any) -> None:
        recorder, held = self._recorder, python_state(self._owner)
        gradients = [each.grad for each in find_instances(self._owner, torch.nn.Parameter) if each.grad is not None]
        with recorder.watching():
            result = function(*arguments)
        leaves: list[Any]
        leaves, self.structure = optree.tree_flatten(result, namespace=NAMESPACE)
        self.recording.outputs = [recorder.view_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        self.leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        self.counts = [now - then for now, then in zip(self._counters.values(), self._before.counters, strict=True)]

        changes = differences(held, python_state(self._owner))
        others = [path for path in changes if path in held or not path.startswith(OPTIMIZER_STATE)]
        self.made_optimizer_state = len(others) < len(changes)
        if others:
            recorder.refuse(f"It changes {others[0]}, and a replay changes only the values of tensors, in place.")
        if strange := [leaf for leaf in leaves if not isinstance(leaf, Tensor) and type(leaf) not in ATOMS]:
            recorder.refuse(f"It gives a {type(strange[0]).__name__}, which is not a tree of tensors.")
        used = {tensor.data_ptr() for tensor in self.recording.external.values()}
        if any(each.layout == torch.strided and each.untyped_storage().data_ptr() in used for each in gradients):
            recorder.refuse("It uses a .grad from an earlier call. Set gradients to None before each backward pass.")
        if self._counters.repeats_a_delay(self.counts):
            recorder.refuse("It calls a delayed part more than once.")

    @property
    def refusal(self) -> str | None:
        return self._recorder.refusal

    def result(self) -> Any:
        return self.structure.unflatten(self.leaves)

    def changed(self, tensors: list[Tensor]) -> list[int]:
        """Which of these the call wrote to."""
        written = {self.recording.external[buffer].data_ptr() for buffer in self._before.buffers}
        return [at for at, tensor in enumerate(tensors) if tensor.data_ptr() in written]

    def keep_outcome(self) -> None:
        self._after = self._state()

    def rewind(self) -> None:
        self._restore(self._before)

    def restore_outcome(self) -> None:
        if self._after:
            self._restore(self._after)

    def mismatch(self, program: Program) -> str | None:
        """How the program, which has just run in the call's place, did otherwise."""
        assert self._after is not None
        replayed, after = self._state(), self._after
        expected = [*after.buffers.values(), *(leaf for leaf in self.leaves if isinstance(leaf, Tensor))]
        found, before = [*replayed.buffers.values(), *program.outputs], list(self._before.buffers.values())
        excess = checking.excess_errors(found, expected, before)
        if excess:
            is_wrong = checking.beyond_rounding(excess, self.recording, list(after.buffers), self.rewind)
            self._restore(replayed)
            if is_wrong:
                return f"Its replay differs from torch by {max(excess.values()):.2g}, which is more than rounding."
        if not all(state.equal(after.random[name]) for name, state in replayed.random.items() if "gauss" not in name):
            return "Its replay leaves the random generators in another state than torch does."
        return None

    def _state(self) -> _State:
        buffers = {buffer: self.recording.external[buffer].clone() for buffer in self._before.buffers}
        generators = [generator.get_state() for generator in self.recording.generators]
        return _State(buffers, generators, rng_state(), self._counters.values())

    @torch.inference_mode()  # Only then may a tensor that was made in that mode be written to.
    def _restore(self, state: _State) -> None:
        for buffer, values in state.buffers.items():
            self.recording.external[buffer].copy_(values)
        for generator, saved in zip(self.recording.generators, state.generators, strict=True):
            generator.set_state(saved)
        set_rng_state(state.random)
        self._counters.move([then - now for then, now in zip(state.counters, self._counters.values(), strict=True)])
