"""The state of each kind of part as flat named tensors, and back. These names are part of the checkpoint format."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.core.tensors import to_numpy, to_torch
from tiller.optim.optimizers import install_state, optimized
from tiller.optim.schedules import set_rate


def join(prefix: str, key: object) -> str:
    """A dotted name, without the level that `torch.compile` adds."""
    return f"{prefix}.{key}".replace("._orig_mod.", ".")


def save_part(name: str, part: Any, owners: Mapping[int, str]) -> dict[str, Tensor]:
    """The tensors of one part. `owners` gives the name of each parameter by its id."""
    if not isinstance(part, Optimizer):
        return _flatten(name, _state_of(part))
    flat = {}
    for parameter in optimized(part):
        for slot, value in part.state.get(parameter, {}).items():
            if isinstance(value, list | tuple | dict):
                raise TillerError(f"Cannot save '{name}': its state '{slot}' is neither a tensor nor a number.")
            flat.update(_flatten(f"{name}.{owners[id(parameter)]}.{slot}", value))
    # A parameter has no state before its first step, so only a count tells "not yet" from "lost".
    return {**flat, f"{name}.entries": torch.tensor(len(flat))}


@dataclass
class Loader:
    """Matches a flat state to parts and notes each misfit, so that nothing is loaded unless all of it fits."""

    unused: dict[str, Tensor]
    owners: Mapping[int, str]
    missing: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)

    def prepare(self, name: str, part: Any) -> Callable[[], object]:
        """Take this part's tensors out of `unused`, and return the function that loads them."""
        if isinstance(part, Optimizer):
            states = self._optimizer_states(name, part)
            return lambda: install_state(part, states)
        # Modules and tensors copy what they are given. Other parts may keep it, and may have changed shape.
        state = self._fill(name, _state_of(part), fixed=isinstance(part, nn.Module | Tensor))
        return lambda: _load(part, state)

    def check(self) -> None:
        """Raise if any key was missing, left over or of the wrong shape."""
        faults = {"Missing": self.missing, "Unexpected": list(self.unused), "Wrong shape": self.misshapen}
        if found := [f"{fault}: {listed(names)}." for fault, names in faults.items() if names]:
            raise TillerError(f"The saved state does not fit. {' '.join(found)}")

    def _fill(self, name: str, current: Any, *, fixed: bool) -> Any:
        """`current`, with each of its leaves replaced by the saved one."""
        if isinstance(current, dict):
            filled = copy.copy(current)  # keeps the version numbers that a module attaches to its state
            for key, value in current.items():
                filled[key] = self._fill(join(name, key), value, fixed=fixed and isinstance(value, Tensor))
            return filled
        if isinstance(current, list | tuple):
            items = [self._fill(join(name, index), value, fixed=fixed) for index, value in enumerate(current)]
            return getattr(current, "_make", type(current))(items)
        if name not in self.unused:
            if not isinstance(current, str | None):
                self.missing.append(name)
            return current
        saved = self.unused.pop(name).detach()
        if isinstance(current, np.ndarray):
            return to_numpy(saved).copy()
        if not isinstance(current, Tensor | None):
            return saved.item()
        if not fixed or current is None:
            return saved.to(saved.device if current is None else current.device, copy=True)
        if saved.shape != current.shape:
            self.misshapen.append(f"{name} is {tuple(saved.shape)} and should be {tuple(current.shape)}")
        return saved

    def _optimizer_states(self, name: str, optimizer: Optimizer) -> list[dict[str, Any]]:
        states: dict[str, dict[str, Any]] = {f"{name}.{self.owners[id(each)]}": {} for each in optimized(optimizer)}
        for key in list(self.unused):
            owner, _, slot = key.rpartition(".")
            if owner in states:
                value = self.unused.pop(key)
                counter = value.ndim == 0 and value.dtype == torch.int64  # saved from a Python int
                states[owner][slot] = int(value) if counter else value
        entries = self.unused.pop(f"{name}.entries", None)
        found = sum(map(len, states.values()))
        slots = sorted({slot for state in states.values() for slot in state})
        if entries is None:
            self.missing.append(f"{name}.entries")
        elif found < int(entries):
            gaps = [f"{owner}.{slot}" for owner, state in states.items() for slot in slots if slot not in state]
            self.missing += gaps or [f"{int(entries) - found} of the {int(entries)} entries of {name}"]
        elif found > int(entries):
            odd = [slot for slot in slots if not all(slot in state for state in states.values() if state)] or slots
            self.unused |= {
                f"{owner}.{slot}": state[slot] for owner, state in states.items() for slot in odd if slot in state
            }
        for parameter, (owner, state) in zip(optimized(optimizer), states.items(), strict=True):
            for slot, value in state.items():
                if isinstance(value, Tensor) and not _suits(slot, value, parameter):
                    self.misshapen.append(f"{owner}.{slot} is {tuple(value.shape)} for {tuple(parameter.shape)}")
        return list(states.values())


def _suits(slot: str, value: Tensor, parameter: Tensor) -> bool:
    # Fused kernels do not check the size of Adam's moments. Other optimisers keep statistics of their own shapes.
    return value.shape == parameter.shape or slot not in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


def _state_of(part: Any) -> Any:
    if isinstance(part, Tensor):
        return part
    return part.get_state() if isinstance(part, torch.Generator) else part.state_dict()


def _load(part: Any, state: Any) -> None:
    if isinstance(part, Tensor):
        part.detach().copy_(state)
    elif isinstance(part, torch.Generator):
        part.set_state(state)
    else:
        part.load_state_dict(state)
    if isinstance(part, LRScheduler):  # torch's schedulers leave it to the optimiser's state to restore the rates
        for group, rate in zip(part.optimizer.param_groups, part.get_last_lr(), strict=True):
            set_rate(group, float(rate))


def _flatten(name: str, value: Any) -> dict[str, Tensor]:
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {path: leaf for key, item in items for path, leaf in _flatten(join(name, key), item).items()}
    if isinstance(value, str | None):  # settings, which the code that builds the part supplies again
        return {}
    if not isinstance(value, Tensor | np.ndarray | np.generic | int | float):
        raise TillerError(f"Cannot save '{name}': a {type(value).__name__} is neither a tensor nor a number.")
    return {name: to_torch(np.float64(value) if isinstance(value, float) else value).detach().contiguous()}
