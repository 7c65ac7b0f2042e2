"""Updates that are recorded once as CUDA graphs, then replayed without Python.

A replay repeats only the tensor operations. Tiller's own counters are moved on here, and each new recording is checked
against a twin of the agent that runs the Python. An agent that fails the check goes on as it is, with a warning.
"""

import contextlib
import logging
import math
import pickle
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from random import Random
from typing import Any, NamedTuple, TypeAlias, cast

import optree
import torch
from numpy.random import Generator, RandomState
from torch import Tensor

from tiller import optim
from tiller.core import NAMESPACE, Agent, Batch, Periodic, Update, current_mode, preserve_rng, rng_state, set_rng_state
from tiller.optim.discovery import find_instances

Capture: TypeAlias = Callable[[Callable[[], Update]], tuple[Callable[[], object], Update]]
"""Records a call's tensor operations without their effects. Gives a function that runs them, and their outputs."""
_log = logging.getLogger("tiller")
_WARM_UP, _MOST_RECORDINGS = 3, 16


class _Recording(NamedTuple):
    inputs: list[Tensor]
    run: Callable[[], object]
    outputs: Update
    counts: list[int]
    """How far one update moves each counter."""


class CapturedUpdate:
    """Stands in for `agent.update`. Each phase, shape of batch and set of delayed parts due has a recording."""

    def __init__(
        self,
        agent: Agent,
        make_spare: Callable[[], Agent],
        capture: Capture,
        warming_up: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self._agent, self._make_spare, self._capture, self._warming_up = agent, make_spare, capture, warming_up
        self._failed = False
        self._schedulers = find_instances(agent, optim.Scheduler)
        self._delays: list[Any] = [*find_instances(agent, Periodic), *find_instances(agent, optim.TargetUpdater)]
        self._seen: Counter[Hashable] = Counter()
        self.recordings: dict[Hashable, _Recording] = {}
        groups = [group for scheduler in self._schedulers for group in scheduler.optimizer.param_groups]
        self._plain_rates = [group for group in groups if not isinstance(group["lr"], Tensor)]

    def __call__(self, batch: Batch) -> Update:
        leaves, structure = optree.tree_flatten(cast(Any, batch), namespace=NAMESPACE)
        due = tuple(bool(part.period) and (part.calls + 1) % part.period == 0 for part in self._delays)
        key = (structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves), due, current_mode())
        if recording := self.recordings.get(key):
            return self._replay(recording, leaves)
        self._seen[key] += 1
        if self._failed or len(self.recordings) == _MOST_RECORDINGS:
            return self._agent.update(batch)
        if self._seen[key] <= _WARM_UP:
            with self._warming_up():
                return self._agent.update(batch)
        before = {name: tensor.clone() for name, tensor in self._agent.state_dict().items()}
        random, counters = rng_state(), self._counters()
        try:
            expected = self._eager_update(batch, before)
            for group in self._plain_rates:  # A number would be fixed in the recording. Some optimisers take no tensor.
                group["lr"] = torch.as_tensor(group["lr"], device=group["params"][0].device)
            with preserve_rng():
                self.recordings[key] = recording = self._record([leaf.clone() for leaf in leaves], structure)
            # Recording runs only the Python, so whatever has changed by now is something that a replay would skip.
            torch.testing.assert_close(dict(self._agent.state_dict()), before, rtol=0, atol=0)
            update = self._replay(recording, leaves)
            torch.testing.assert_close(dict(self._agent.state_dict()), expected, rtol=1e-4, atol=1e-6)
        except Exception as error:  # A fault of the update itself comes again below.
            cause = " ".join(str(error).split())[:300]
            _log.warning(f"This agent's update cannot be replayed as a CUDA graph, so it runs more slowly. {cause}")
            self._failed, self.recordings = True, {}
            for group in self._plain_rates:
                group["lr"] = float(group["lr"])
            self._agent.load_state_dict(before)
            self._set_counters(counters)
            set_rng_state(random)
            return self._agent.update(batch)
        return update

    def _eager_update(self, batch: Batch, state: dict[str, Tensor]) -> dict[str, Tensor]:
        with preserve_rng():
            spare = self._make_spare()
        spare.load_state_dict(state)
        on_gpu = any(tensor.is_cuda for tensor in state.values())
        with preserve_rng():
            generators = _host_generators(spare, on_gpu)
            with _refusing_host_reads() if on_gpu else contextlib.nullcontext():
                spare.update(batch)
            if _host_generators(spare, on_gpu) != generators:
                raise RuntimeError(
                    "It draws random numbers from NumPy, Python or the CPU, which a replay would repeat."
                )
        return dict(spare.state_dict())

    def _record(self, inputs: list[Tensor], structure: optree.PyTreeSpec) -> _Recording:
        counters, factors = self._counters(), [scheduler.factors for scheduler in self._schedulers]
        for scheduler in self._schedulers:  # A rate both set and used within an update would be fixed. Now it fails.
            scheduler.factors = [lambda step: math.nan] * len(scheduler.factors)
        try:
            run, outputs = self._capture(lambda: self._agent.update(structure.unflatten(inputs)))
        finally:
            for scheduler, own in zip(self._schedulers, factors, strict=True):
                scheduler.factors = own
        counts = [now - then for now, then in zip(self._counters(), counters, strict=True)]
        if any(count > 1 and part.period != 1 for part, count in zip(self._delays, counts, strict=False)):
            raise RuntimeError("It calls a delayed part more than once.")
        self._set_counters(counters)
        return _Recording(inputs, run, outputs, counts)

    def _replay(self, recording: _Recording, leaves: list[Tensor]) -> Update:
        for fixed, leaf in zip(recording.inputs, leaves, strict=True):
            fixed.copy_(leaf)
        recording.run()
        self._set_counters([now + count for now, count in zip(self._counters(), recording.counts, strict=True)])
        return recording.outputs

    def _counters(self) -> list[int]:
        return [part.calls for part in self._delays] + [scheduler.steps for scheduler in self._schedulers]

    def _set_counters(self, values: list[int]) -> None:
        for part, calls in zip(self._delays, values, strict=False):
            part.calls = calls
        for scheduler, steps in zip(self._schedulers, values[len(self._delays) :], strict=True):
            scheduler.load_state_dict({"steps": torch.tensor(steps)})


def _host_generators(agent: Agent, on_gpu: bool) -> bytes:
    """The state of each generator that a replay would not draw from, whether global or the agent's own."""
    own = [each for kind in (Generator, RandomState, Random) for each in find_instances(agent, kind)]
    shared = {name: state.tolist() for name, state in rng_state().items() if name.startswith(("python", "numpy"))}
    return pickle.dumps([own, shared, on_gpu and torch.get_rng_state().tolist()])


@contextlib.contextmanager
def _refusing_host_reads() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
