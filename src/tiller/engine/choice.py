"""Which engine a run gets, and the functions that it replays."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias, TypeVar, cast

import torch

from tiller.core.distributed.collectives import all_gather_object
from tiller.engine.counters import Counters
from tiller.engine.cuda_graphs import CudaGraph
from tiller.engine.native.compiler import BuildError, find_compiler
from tiller.engine.native.program import NativeProgram
from tiller.engine.python_state import differences, held_state
from tiller.engine.recording import Program, Recording
from tiller.engine.replay import Replayed

EngineName: TypeAlias = Literal["auto", "native", "torch"]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_log = logging.getLogger("tiller")
FEWEST_CALLS = 1000
"""About as many calls of a small update as repay a build."""


class Engine:
    """Replays the functions of one owner, such as an agent's update and its policy's acting."""

    def __init__(self, name: Literal["native", "torch"], device: torch.device, owner: object) -> None:
        self.description = "torch"
        """All that decides how it rounds."""
        self.functions: list[Replayed] = []
        self.has_given_up = False
        """A checkpoint keeps this, so that a resumed run rounds alike."""
        self._owner = owner
        self._build: Callable[[Recording], Program] | None = None
        if name == "native":
            self._choose_backend(device)

    def replay(
        self,
        name: str,
        function: _Function,
        *,
        prepare: Callable[[], None] = lambda: None,
        together: bool = False,
    ) -> _Function:
        """A stand-in for `function`. If every rank calls it `together`, it may use collectives."""
        if self._build is None:

            def plain(*arguments: Any) -> Any:
                prepare()
                return function(*arguments)

            return cast(_Function, plain)

        def on_refusal(reason: str) -> None:
            _log.warning(f"The {name} cannot be replayed, so it runs in plain torch, more slowly. {reason}")
            self.give_up()

        self.functions.append(
            Replayed(function, self._owner, self._build, on_refusal, prepare=prepare, together=together)
        )
        return cast(_Function, self.functions[-1])

    def give_up(self) -> None:
        """For every function, since one that is no longer watched could change what the others take to be fixed."""
        self.has_given_up = True
        for function in self.functions:
            function.turn_off()

    @contextlib.contextmanager
    def allowing_changes(self) -> Iterator[None]:
        """Within this block, the owner may be changed in any way. If it is, its functions are recorded afresh."""
        if not self.functions:
            yield
            return
        before = held_state(self._owner)
        with Counters(self._owner).showing_numbers():
            yield
        if differences(before, held_state(self._owner)):
            for function in self.functions:
                function.forget()

    def _choose_backend(self, device: torch.device) -> None:
        if device.type == "cuda":
            self._build, self.description = functools.partial(CudaGraph, device=device), "CUDA graphs"
        elif device.type == "cpu":
            try:
                compiler = find_compiler()
            except BuildError as error:
                _log.warning(f"This runs in plain torch, which is several times slower. {error}")
            else:
                self._build = functools.partial(NativeProgram, compiler=compiler)
                self.description = f"native: {compiler}"

    def agree_with_other_ranks(self) -> None:
        """Ranks must round alike, or their weights would drift apart. Graphs do not capture their exchanges."""
        everyones = all_gather_object(self.description)
        if len(set(everyones)) > 1:
            _log.warning(f"The ranks' engines differ, so all run in plain torch: {'; '.join(sorted(set(everyones)))}.")
        if len(set(everyones)) > 1 or (len(everyones) > 1 and self.description == "CUDA graphs"):
            self._build, self.description = None, "torch"


def replayed(
    function: _Function,
    owner: object,
    *,
    calls: int,
    engine: EngineName = "auto",
    device: torch.device | str = "cpu",
) -> _Function:
    """A faster stand-in for `function`, which takes and gives trees of tensors and will be called `calls` times.

    `owner` is, or holds, every module, optimiser and scheduler that it uses. Between calls, only the values of their
    tensors may change, in place. Results carry no gradients. `calls` counts updates of a small network, so a function
    that does the work of several may count as several.
    """
    is_native = engine == "native" or (engine == "auto" and calls >= FEWEST_CALLS)
    name = f"function {getattr(function, '__name__', '')}".strip()
    stand_in = Engine("native" if is_native else "torch", torch.device(device), owner).replay(name, function)
    return cast(_Function, lambda *arguments: stand_in(*arguments))  # A plain function, which its owner may hold.
