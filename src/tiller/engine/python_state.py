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
from tiller.core import Periodic
from tiller.optim.discovery import ATOMS, children, walk

OPTIMIZER_STATE = "the state of "
_COUNTED = (Periodic, optim.TargetUpdater, optim.Scheduler)
_LIBRARIES = frozenset({"tiller", "torch", "numpy", *sys.stdlib_module_names})
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def python_state(owner: object) -> dict[str, object]:
    """What `owner` holds, and the global generators that are not torch's."""
    numpy_state = pickle.dumps(np.random.get_state())
    return {"Python's random generator": random.getstate(), "NumPy's random generator": numpy_state} | held_state(owner)


def held_state(owner: object) -> dict[str, object]:
    """By dotted path. Two of these are equal if a recording made at one time would still hold at the other."""
    return dict(entry for path, item in walk(owner) for entry in _entries(path, item))


def differences(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [path for path in before | after if before.get(path, ...) != after.get(path, ...)]


def _entries(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    kind = type(item)
    for name, value in _named_by_code(item):
        is_collection = type(value) in (dict, list, set, deque)
        yield name, _summary((len(value), *(part for _, part in children(value))) if is_collection else value)
    if issubclass(kind, torch.optim.Optimizer):
        for number, group in enumerate(item.param_groups):
            yield from ((f"{path}.{key}[{number}]", _summary(value)) for key, value in group.items() if key != "params")
        for number, slots in enumerate(item.state.values()):
            yield from ((f"{OPTIMIZER_STATE}{path}.{key}[{number}]", _summary(value)) for key, value in slots.items())
    elif issubclass(kind, _GENERATORS):
        yield f"the random generator {path}", pickle.dumps(item)
    else:
        for key, child in children(item):
            is_counter = issubclass(kind, _COUNTED) and key in ("_calls", "_steps")
            if not is_counter:
                yield f"{path}.{key}".lstrip("."), _summary(child)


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
    if kind in ATOMS or issubclass(kind, np.generic) or kind is tuple:
        return repr(value) if kind is not tuple else [repr(each) for each in value if type(each) in ATOMS]
    return id(value)
