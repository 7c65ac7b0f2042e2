"""Everything that an object holds apart from the values of its tensors. A replay changes none of it, and sees none."""

import contextlib
import pickle
import random
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiller import optim
from tiller.core.runtime.periodic import DelayedPart
from tiller.optim.discovery import ATOMS, children, walk

OPTIMIZER_STATE = "the state of "
_COUNTED = (DelayedPart, optim.Scheduler)
_LIBRARIES = frozenset({"tiller", "torch", "numpy", *sys.stdlib_module_names})
_OPTIMIZER_TABLES = ("state", "param_groups")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def python_state(owner: object) -> dict[str, object]:
    """What `owner` holds, and the global generators that are not torch's."""
    numpy_state = pickle.dumps(np.random.get_state())
    return {"Python's random generator": random.getstate(), "NumPy's random generator": numpy_state} | held_state(owner)


def held_state(owner: object) -> dict[str, object]:
    """By dotted path. Two of these are equal if a recording made at one time would still hold at the other."""
    state, seen, roots = dict[str, object](), dict[int, Any](), deque([("", owner)])
    while roots:
        root_path, root = roots.popleft()
        for path, item in walk(root, seen):
            path = f"{root_path}.{path}".strip(".")
            state.update(_entries(path, item, is_owned=root is owner))
            beyond = [*_named_by_code(item), *_optimizer_attributes(path, item)]
            state.update((name, _summary(value)) for name, value in beyond)
            roots += beyond
    return state


def differences(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [path for path in before | after if before.get(path, ...) != after.get(path, ...)]


def _entries(path: str, item: Any, *, is_owned: bool) -> Iterator[tuple[str, Any]]:
    kind = type(item)
    if issubclass(kind, torch.optim.Optimizer):
        for number, group in enumerate(item.param_groups):
            yield from ((f"{path}.{key}[{number}]", _summary(value)) for key, value in group.items() if key != "params")
        for number, slots in enumerate(item.state.values()):
            yield from ((f"{OPTIMIZER_STATE}{path}.{key}[{number}]", _summary(value)) for key, value in slots.items())
    elif issubclass(kind, _GENERATORS):
        yield f"the random generator {path}", pickle.dumps(item)
    elif hasattr(kind, "__next__"):  # There is no telling whether it has moved on.
        yield f"the iterator {path}", object()
    else:
        for key, child in children(item):
            is_counter = is_owned and issubclass(kind, _COUNTED) and key in ("_calls", "_steps")
            if not is_counter:
                yield f"{path}.{key}".lstrip("."), _summary(child)


def _optimizer_attributes(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    if issubclass(type(item), torch.optim.Optimizer):
        yield from ((f"{path}.{key}", value) for key, value in vars(item).items() if key not in _OPTIMIZER_TABLES)


def _named_by_code(item: Any) -> Iterator[tuple[str, Any]]:
    """The class attributes, globals and closures that a user's own class or function can reach by name."""
    is_function = type(item) is FunctionType
    for code in [item] if is_function else type(item).__mro__:
        if str(code.__module__).partition(".")[0] in _LIBRARIES:
            continue
        members = {"": item} if is_function else vars(code)
        for name, member in members.items():
            if type(member) is FunctionType:
                scope = member.__globals__
                yield from ((f"the global {each}", scope[each]) for each in member.__code__.co_names if each in scope)
                for each, cell in zip(member.__code__.co_freevars, member.__closure__ or (), strict=True):
                    with contextlib.suppress(ValueError):  # An empty cell.
                        yield f"{each} in {member.__qualname__}", cell.cell_contents
            elif not name.startswith("__"):
                yield f"{code.__name__}.{name}", member


def _summary(value: Any) -> object:
    kind = type(value)
    if issubclass(kind, Tensor):
        return value.layout == torch.strided and value.data_ptr(), value.shape, value.requires_grad
    if issubclass(kind, np.ndarray) and value.dtype != object:
        return zlib.crc32(np.ascontiguousarray(value).tobytes()) if value.nbytes < 2**24 else id(value)
    if kind is tuple:
        return list(map(_summary, value))
    return repr(value) if kind in ATOMS or issubclass(kind, np.generic) else id(value)
