"""CUDA graphs, with a stand-in that needs no GPU: a tape of operators, run again on the same memory."""

import contextlib
import dataclasses
import random

import numpy as np
import optree
import pytest
import torch
from tiny_runs import CASES, QUIET, assert_same_tensors, timeless
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tiller
from tiller import agents, optim
from tiller.agents.bc import BC
from tiller.engine.captured_update import CapturedUpdate
from tiller.nn.layers.kernels import Kernel


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, operator, types, given=(), keywords=None):
        keywords, tags = keywords or {}, operator.tags
        by_mask = operator is not torch.ops.aten.index.Tensor or any(
            getattr(i, "dtype", 0) == torch.bool for i in given[1]
        )
        if torch.Tag.data_dependent_output in tags or (torch.Tag.dynamic_output_shape in tags and by_mask):
            raise RuntimeError(f"{operator} reads a value to the host.")
        named = dict(zip((each.name for each in operator._schema.arguments), given, strict=False)) | keywords
        for each in operator._schema.arguments:
            if each.alias_info and each.alias_info.is_write and torch.Tag.inplace_view not in tags:
                self.overwritten += [(leaf, leaf.clone()) for leaf in optree.tree_leaves(named[each.name])]
        result = operator(*given, **keywords)
        if not operator.is_view and torch.Tag.inplace_view not in tags and operator.namespace == "aten":
            self.calls.append((operator, *optree.tree_map(_pinned, (given, keywords, result))))
        return result

    @torch.no_grad()
    def run(self):
        for operator, given, keywords, result in self.calls:
            again = operator(*given, **keywords)
            for old, new in zip(optree.tree_leaves(result), optree.tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def _pinned(leaf):
    return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf


class NoExits(TorchFunctionMode):
    def __torch_function__(self, function, types, given=(), keywords=None):
        if function.__name__ in ("numpy", "tolist", "__array__"):
            raise RuntimeError(f"{function.__name__} reads a value to the host.")
        if function.__name__ == "one_hot":  # On a CPU, unlike a GPU, torch reads the indices to check them.
            return (given[0][..., None] == torch.arange(given[1])).long()
        return function(*given, **keywords or {})


@torch.no_grad()
def undo(tape):
    for tensor, before in reversed(tape.overwritten):
        tensor.detach().copy_(before)


def record(function):
    try:
        with Tape() as tape, NoExits():
            return tape.run, function()
    finally:
        undo(tape)


@pytest.fixture
def replayed(monkeypatch):
    """Trains plainly and with replays, on plain torch as a GPU does, and gives the recordings."""
    monkeypatch.setattr(tiller.nn, "choose_kernel", lambda *given: Kernel())

    def both(config, out, **given):
        plain, made = tiller.train(config, out=out / "plain", preset="none", **given, **QUIET), []
        monkeypatch.setattr(
            tiller.engine,
            "make_update",
            lambda agent, spare, *_, **__: made.append(CapturedUpdate(agent, spare, record)) or made[0],
        )
        taped = tiller.train(config, out=out / "taped", preset="none", **given, **QUIET)
        torch.testing.assert_close(timeless(taped), timeless(plain), rtol=1e-3, atol=1e-4)
        assert_same_tensors(plain, taped, atol=1e-4)
        return made[0].recordings

    return both


@pytest.mark.parametrize("name", [name for name in CASES if name != "trpo"])
def test_an_update_is_one_tape_with_no_host_read_and_replaying_it_trains_alike(name, log, replayed, tmp_path, caplog):
    config, given = CASES[name]
    if name in ("dt", "odt"):  # Only on a CPU does dropout draw its bits from NumPy.
        config = dataclasses.replace(config, dropout=0)
    if name == "td3bc":  # Its loss changes online, so the offline recording must not serve there.
        config, given = dataclasses.replace(config, online_penalty=0), given | {"updates": 20}
    recordings = replayed(config, tmp_path, **given | ({"data": log} if "data" in given else {}))
    assert "CUDA graph" not in caplog.text
    assert len(recordings) >= 1 + (getattr(config, "policy_delay", 1) > 1)


def test_trpo_reads_to_the_host_only_in_its_line_search(replayed, tmp_path, monkeypatch):
    monkeypatch.setattr(agents.trpo.TRPO, "search", lambda self, samples, old, before, step: step.square().sum())
    assert replayed(CASES["trpo"][0], tmp_path, **CASES["trpo"][1])


class Counting(BC):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.count = 0
        self.state_dict = lambda: self.parts.state_dict() | {"count": torch.tensor(self.count)}
        self.load_state_dict = self.load

    def load(self, state):
        self.count = int(state["count"])
        self.parts.load_state_dict({name: tensor for name, tensor in state.items() if name != "count"})

    def update(self, batch):
        self.count += 1
        return super().update(dataclasses.replace(batch, action=batch.action / self.count))


class Reading(BC):
    def update(self, batch):
        return super().update(dataclasses.replace(batch, action=batch.action / batch.action.abs().max().item()))


class SteppingFirst(BC):
    def update(self, batch):
        self.scheduler.step()
        return super().update(batch)


class Drawing(BC):
    """The draws matter too little for a comparison of one update to show them."""

    draw = staticmethod(np.random.rand)

    def update(self, batch):
        return super().update(dataclasses.replace(batch, action=batch.action + 1e-9 * self.draw()))


class DrawingInPython(Drawing):
    draw = staticmethod(lambda: random.gauss(0, 1))


class DrawingOnItsOwn(Drawing):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.generator = np.random.default_rng(0)

    def draw(self):
        return self.generator.random()


class TakingNoTensorRate(BC):
    def __init__(self, config, setup):
        super().__init__(config, setup)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), 0.01, foreach=True)
        self.scheduler = optim.Scheduler(self.optimizer, lambda step: 1 / (1 + step))
        self.parts = optim.Bundle(policy=self.policy, optimizer=self.optimizer, scheduler=self.scheduler)
        self.state_dict, self.load_state_dict = self.parts.state_dict, self.parts.load_state_dict


@pytest.mark.parametrize(
    "kind", [Counting, Reading, SteppingFirst, Drawing, DrawingInPython, DrawingOnItsOwn, TakingNoTensorRate]
)
def test_an_update_that_a_replay_would_change_runs_as_it_is(kind, log, replayed, tmp_path, caplog):
    class Config(agents.BCConfig):
        def build(self, setup):
            return kind(self, setup)

    assert not replayed(Config(hidden=(8,), batch_size=4), tmp_path, data=log, updates=12)
    assert caplog.text.count("cannot be replayed as a CUDA graph") == 1


def test_warm_up_and_capture_share_a_side_stream_of_the_runs_own_gpu(log, tmp_path, monkeypatch):
    calls, make_update = [], tiller.engine.make_update

    class Stream(str):
        def wait_stream(self, other):
            calls.append(f"{self} waits for {other}")

    def graph(graph, stream):
        calls.append(f"capture on {stream}")
        raise RuntimeError("There is no GPU.")

    monkeypatch.setattr(torch.cuda, "Stream", lambda device: Stream(f"side {device}"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(f"usual {device}"))
    monkeypatch.setattr(torch.cuda, "stream", lambda stream: contextlib.nullcontext(calls.append(f"on {stream}")))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    monkeypatch.setattr(
        tiller.engine, "make_update", lambda *given, **_: make_update(*given[:2], torch.device("cuda:1"))
    )
    tiller.train(CASES["bc"][0], data=log, updates=5, out=tmp_path, **QUIET)
    warm_up = ["side cuda:1 waits for usual cuda:1", "on side cuda:1", "usual cuda:1 waits for side cuda:1"]
    assert calls == [*warm_up * 3, "capture on side cuda:1"]
