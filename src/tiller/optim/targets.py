"""Target networks: slow copies that follow a network in training."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from tiller.core.errors import TillerError
from tiller.core.runtime.compiling import uncompiled
from tiller.core.runtime.periodic import DelayedPart
from tiller.optim._foreach import foreach

Weights: TypeAlias = nn.Module | Tensor | Iterable[nn.Module | Tensor]
_Module = TypeVar("_Module", bound=nn.Module)


def make_target(module: _Module) -> _Module:
    """A deep copy of `module` whose parameters take no gradients."""
    return copy.deepcopy(module).requires_grad_(False)


def soft_update(target: Weights, source: Weights, tau: float) -> None:
    """In place, target += tau * (source - target) for parameters, and a copy for buffers (Lillicrap et al., 2016).

    Each side is a module, a tensor, or a list of them; the two must match in names, shapes and dtypes. A weight that
    both share stays put. To update repeatedly, `TargetUpdater` pairs the tensors only once.
    """
    _check_tau(tau)
    pairs = _Pairs(target, source)
    _follow(pairs.targets(), pairs.sources(), pairs.blended, tau)


def hard_update(target: Weights, source: Weights) -> None:
    """Copy parameters and buffers from `source` to `target` in place: a `soft_update` with tau = 1."""
    soft_update(target, source, 1.0)


class TargetUpdater(DelayedPart):
    """Call it after each update: on every `period`-th call it makes a `soft_update` of `target` from `source`.

    `init_copy` starts the target as a copy of the source. With `delayed`, a hidden stage starts from the source and
    follows it (on every call if tau < 1, and otherwise when due), and a due call first copies the stage to the target,
    which therefore lags. Move the networks to their device before building a delayed updater.
    """

    def __init__(
        self,
        target: Weights,
        source: Weights,
        *,
        tau: float,
        period: int = 1,
        init_copy: bool = True,
        delayed: bool = False,
    ) -> None:
        _check_tau(tau)
        if period < 1 or period % 1:
            raise TillerError(f"period must be a whole number from 1 up, got {period}.")
        self.tau = tau
        self.period: int = period
        self._calls = 0
        self._pairs = pairs = _Pairs(target, source)
        self._stage = [tensor.detach().clone() for tensor in pairs.sources()] if delayed else []
        if init_copy:
            _follow(pairs.targets(), pairs.sources(), pairs.blended, 1.0)

    @uncompiled
    def __call__(self) -> None:
        self._calls += 1
        pairs, due = self._pairs, self._calls % self.period == 0
        if self._stage:
            if due:
                _follow(pairs.targets(), self._stage, pairs.blended, 1.0)
            if due or self.tau < 1:
                _follow(self._stage, pairs.sources(), pairs.blended, self.tau)
        elif due:
            _follow(pairs.targets(), pairs.sources(), pairs.blended, self.tau)

    def state_dict(self) -> dict[str, Tensor]:
        """The number of calls and, if delayed, the stage. The networks are saved by their owner."""
        return {"calls": torch.tensor(self.calls), **self._named_stage()}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Copy in what `state_dict` gave."""
        expected = {(name, tensor.shape) for name, tensor in self.state_dict().items()}
        if differing := expected ^ {(name, tensor.shape) for name, tensor in state.items()}:
            raise TillerError(f"The target updater's state differs in {', '.join(sorted(dict(differing)))}.")
        self.calls = int(state["calls"])
        for name, tensor in self._named_stage().items():
            tensor.copy_(state[name].detach())

    def _named_stage(self) -> dict[str, Tensor]:
        return {f"stage{name}": tensor for name, tensor in zip(self._pairs.names(), self._stage, strict=False)}


class _Pairs:
    """The tensors of a target and a source side by side: first the `blended` ones, then those that are copied.

    It reads the modules' own tables, since `named_parameters` alone would take longer than the whole update.
    """

    def __init__(self, target: Weights, source: Weights) -> None:
        self._seen: set[int] = set()
        self._names: list[str] = []
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []
        # Modules replace their buffers, in `.to()` for one, so these are looked up on each use.
        self._copied: list[tuple[str, Mapping[str, Any], Mapping[str, Any], str]] = []
        targets, sources = ([side] if isinstance(side, nn.Module | Tensor) else list(side) for side in (target, source))
        if len(targets) != len(sources) or not targets:
            raise TillerError(f"Cannot pair {len(targets)} target items with {len(sources)} source items.")
        for index, (ours, theirs) in enumerate(zip(targets, sources, strict=True)):
            if isinstance(ours, nn.Module) and isinstance(theirs, nn.Module):
                self._add_module(f".{index}" if len(targets) > 1 else "", ours, theirs)
            else:
                self._add_table("", {str(index): ours}, {str(index): theirs}, blend=True)
        self.blended = len(self._targets)

    def names(self) -> list[str]:
        return self._names + [name for name, *_ in self._copied]

    def targets(self) -> list[Tensor]:
        return self._targets + [table[key] for _, table, _, key in self._copied]

    def sources(self) -> list[Tensor]:
        return self._sources + [table[key] for _, _, table, key in self._copied]

    def _add_module(self, path: str, target: Any, source: Any) -> None:
        if "_orig_mod" in target._modules or "_orig_mod" in source._modules:  # the wrapper of `torch.compile`
            target, source = getattr(target, "_orig_mod", target), getattr(source, "_orig_mod", source)
        if target._parameters or source._parameters:
            self._add_table(path, target._parameters, source._parameters, blend=True)
        if target._buffers or source._buffers:
            self._add_table(path, target._buffers, source._buffers, blend=False)
        if target._modules or source._modules:
            _check_keys(path, target._modules, source._modules)
            for key, ours in target._modules.items():
                theirs = source._modules[key]
                if ours is theirs:
                    continue
                if ours is None or theirs is None:
                    raise TillerError(f"Only one of the target and the source has {f'{path}.{key}'[1:]}.")
                self._add_module(f"{path}.{key}", ours, theirs)

    def _add_table(self, path: str, targets: Mapping[str, Any], sources: Mapping[str, Any], *, blend: bool) -> None:
        _check_keys(path, targets, sources)
        for key, ours in targets.items():
            theirs, name = sources[key], f"{path}.{key}"
            if ours is theirs:
                continue
            tensors = isinstance(ours, Tensor) and isinstance(theirs, Tensor)
            if not tensors or ours.shape != theirs.shape or ours.dtype != theirs.dtype:
                raise TillerError(f"{name[1:]} is {_describe(ours)} in the target, {_describe(theirs)} in the source.")
            if not blend or not (ours.is_floating_point() or ours.is_complex()):
                self._copied.append((name, targets, sources, key))
            elif id(ours) not in self._seen:  # a tied weight must blend only once
                self._seen.add(id(ours))
                self._names.append(name)
                self._targets.append(ours)
                self._sources.append(theirs)


def _follow(targets: list[Tensor], sources: list[Tensor], blended: int, tau: float) -> None:
    if tau == 1:
        blended = 0  # a copy is exact, and also overwrites a NaN
    with torch.no_grad():
        if blended:
            foreach.lerp_(targets[:blended], sources[:blended], tau)
        if blended < len(targets):
            foreach.copy_(targets[blended:], sources[blended:])


def _check_tau(tau: float) -> None:
    if not 0 <= tau <= 1:
        raise TillerError(f"tau is the source's weight and must lie in [0, 1], got {tau}.")


def _check_keys(path: str, targets: Mapping[str, Any], sources: Mapping[str, Any]) -> None:
    if targets.keys() != sources.keys():
        names = sorted(f"{path}.{key}"[1:] for key in targets.keys() ^ sources.keys())
        raise TillerError(f"Only one of the target and the source has {', '.join(names)}.")


def _describe(value: Any) -> str:
    return f"{value.dtype} {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
