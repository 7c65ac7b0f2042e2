"""A function of tensors that is recorded once for each kind of call, checked, and from then on replayed.

A run must give the same bits wherever it is resumed, and a replay rounds otherwise than torch does. So a call that was
run in torch to record it is undone and replayed. Only a call that no replay could stand for keeps torch's result.
"""

import contextlib
import dataclasses
import enum
import gc
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import optree
import torch
from torch import Tensor

from tiller.core import NAMESPACE, TillerError, current_mode
from tiller.core.distributed.collectives import all_reduce_max, world_size
from tiller.core.runtime.recording import recorder as active_recorder
from tiller.engine.counters import Counters
from tiller.engine.recording import Program, Recording
from tiller.engine.trial import Trial
from tiller.optim.discovery import ATOMS, find_instances

_MOST_RECORDINGS = 32
_RECHECK_FACTOR = 64
_OTHER_RANK = "Another rank cannot replay it."


class _Way(enum.IntEnum):
    """How a call is made. Ranks take the highest that any of them needs."""

    REPLAY, RECORD, TORCH = range(3)


@dataclasses.dataclass
class _Replay:
    recording: Recording
    program: Program
    inputs: list[Tensor]
    changed_inputs: list[int]
    results: list[Any]
    """The leaves of the result, among them the program's outputs."""
    structure: optree.PyTreeSpec
    counts: list[int]
    """How far a call moves each counter."""
    calls: int = 1
    recheck_at: int = 2
    """When it is recorded again. That shows a dependence on what cannot be watched, such as the clock."""


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Recording makes many small objects and no cycles. Searching for those would only slow it."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Replayed:
    """Stands in for `function`, whose state is all held by `owner`. Results carry no gradients.

    `build` makes a program of a recording. `on_refusal` is told why, if the function turns out not to be replayable.
    `prepare` runs before the function's own Python does. If every rank calls it `together`, it may use collectives.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        owner: object,
        build: Callable[[Recording], Program],
        on_refusal: Callable[[str], None],
        *,
        prepare: Callable[[], None] = lambda: None,
        together: bool = False,
    ) -> None:
        self._function, self._owner, self._build, self._on_refusal = function, owner, build, on_refusal
        self._prepare = prepare
        self._agreed: Callable[[int], int] = all_reduce_max if together and world_size() > 1 else int
        """The highest of the ranks' values."""
        self._is_on = True
        self.forget()

    def __call__(self, *arguments: Any) -> Any:
        if active_recorder.get():
            return self._function(*arguments)
        if not self._is_on:
            self._agreed(_Way.TORCH)
            return self._in_torch(arguments)
        leaves: list[Any]
        leaves, structure = optree.tree_flatten(arguments, namespace=NAMESPACE)  # type: ignore[arg-type]
        kinds = tuple([(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else _kind(leaf) for leaf in leaves])
        key = (structure, kinds, self._counters.due(), current_mode())
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if replay := self.replays.get(key):
            replay.calls += 1
            if tensors:
                torch._foreach_copy_(replay.inputs, tensors)
        way: int = _Way.REPLAY if replay and replay.calls != replay.recheck_at else _Way.RECORD
        way = self._agreed(_Way.TORCH if None in kinds else way)
        if way == _Way.TORCH:
            self._refuse("It is given something that is no tensor." if None in kinds else _OTHER_RANK)
            return self._in_torch(arguments)
        if replay and way == _Way.REPLAY:
            inputs, changed, result = replay.inputs, replay.changed_inputs, self._run(replay)
        else:
            inputs = replay.inputs if replay else [each.detach().clone().contiguous() for each in tensors]
            fixed = (each.detach() for each in inputs)  # The function may reshape its own, or ask for their gradients.
            given = structure.unflatten([next(fixed) if isinstance(leaf, Tensor) else leaf for leaf in leaves])
            if not (outcome := self._record(key, given, inputs)):
                return self._in_torch(arguments)
            result, changed = outcome
        for at in changed:
            tensors[at].detach().copy_(inputs[at])
        return result

    def forget(self) -> None:
        """Record afresh, as is needed once the owner has been changed from outside."""
        self.replays: dict[Hashable, _Replay] = {}
        self._counters = Counters(self._owner)
        _fuse_adam(self._owner)

    def turn_off(self) -> None:
        self._is_on, self.replays = False, {}

    def _run(self, replay: _Replay) -> Any:
        replay.program.run()
        self._counters.move(replay.counts)
        return replay.structure.unflatten(
            [each.clone() if isinstance(each, Tensor) else each for each in replay.results]
        )

    @_without_garbage_collection()
    def _record(self, key: Hashable, arguments: Any, inputs: list[Tensor]) -> tuple[Any, list[int]] | None:
        """Gives the result, and which inputs were changed in place. Gives None if the call is still to be made."""
        self._prepare()
        trial = Trial(self._owner, self._counters)
        try:
            trial.run(self._function, arguments)
        except Exception as error:  # A fault of the function itself will come again.
            if isinstance(error, TillerError) or self._agreed is not int:  # Other ranks could not follow a second try.
                raise
            trial.rewind()
            self._counters.rates_as_numbers()  # Some optimisers take no tensor.
            self._refuse(_brief(error))
            return None
        changed = trial.changed(inputs)
        try:
            self._require(trial.refusal)
            if self._agreed(trial.made_optimizer_state):
                return trial.result(), changed
            return self._replay_in_its_place(key, trial, inputs, changed), changed
        except TillerError:
            raise
        except Exception as error:
            trial.restore_outcome()
            self._refuse(_brief(error))
            return trial.result(), changed

    def _replay_in_its_place(self, key: Hashable, trial: Trial, inputs: list[Tensor], changed: list[int]) -> Any:
        known = self.replays.get(key)
        self._require(_difference(known, trial) if known else self._too_many())
        trial.keep_outcome()
        replay = known or self._compile(trial, inputs, changed)
        self._require(replay if isinstance(replay, str) else None)
        assert not isinstance(replay, str)
        trial.rewind()
        result = self._run(replay)
        self._require(None if known else trial.mismatch(replay.program))
        if replay.calls == replay.recheck_at:
            replay.recheck_at *= _RECHECK_FACTOR
        self.replays[key] = replay
        return result

    def _in_torch(self, arguments: Any) -> Any:
        self._prepare()
        return self._function(*arguments)

    def _refuse(self, reason: str) -> None:
        self.turn_off()
        self._on_refusal(reason)

    def _compile(self, trial: Trial, inputs: list[Tensor], changed: list[int]) -> _Replay | str:
        try:
            program = self._build(trial.recording)
        except Exception as error:  # Whatever goes wrong here, torch can still do the work.
            return _brief(error)
        outputs = iter(program.outputs)
        results = [next(outputs) if isinstance(leaf, Tensor) else leaf for leaf in trial.leaves]
        return _Replay(trial.recording, program, inputs, changed, results, trial.structure, trial.counts)

    def _too_many(self) -> str | None:
        is_full = len(self.replays) == _MOST_RECORDINGS
        return f"It is called with more than {_MOST_RECORDINGS} shapes of input." if is_full else None

    def _require(self, fault: str | None) -> None:
        if self._agreed(fault is not None):
            raise _RefusedError(fault or _OTHER_RANK)


class _RefusedError(Exception):
    pass


def _kind(leaf: object) -> Hashable:
    """A number is fixed in its recording. Anything else could change unseen."""
    return repr(leaf) if type(leaf) in ATOMS else None


def _difference(replay: _Replay, trial: Trial) -> str | None:
    then, now = (
        (structure, counts, [repr(leaf) for leaf in leaves if not isinstance(leaf, Tensor)])
        for structure, counts, leaves in (
            (replay.structure, replay.counts, replay.results),
            (trial.structure, trial.counts, trial.leaves),
        )
    )
    if then == now and replay.recording.does_the_same_as(trial.recording):
        return None
    return f"Its call {replay.calls:,} differs from its first, so it depends on more than tensors."


def _fuse_adam(owner: object) -> None:
    """Torch's other ways to take the same step read its count into Python."""
    for optimizer in find_instances(owner, torch.optim.Adam):
        for group in optimizer.param_groups:
            if not group["fused"] and not group["differentiable"] and all(each.is_cpu for each in group["params"]):
                group["fused"], group["foreach"] = True, None


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
