"""Find the modules, parameters and optimisers that any object holds, without running any of its code."""

import contextlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from logging import Logger
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tiller.optim.optimizers import optimized
from tiller.optim.schedules import Scheduler

T = TypeVar("T")
# Classes, Python modules, functions and loggers lead to the whole process, and not to what one object holds.
_OPAQUE = (Tensor, Optimizer, type, ModuleType, FunctionType, Logger)
ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None)})
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def find_parameters(obj: object) -> list[tuple[str, nn.Parameter]]:
    """(dotted path, parameter) for every `nn.Parameter` that `obj` holds, each once.

    The search follows attributes, slots, dicts, lists, tuples, sets and bound methods, inside modules too, so it finds
    what `Module.parameters` misses. It evaluates no property. Of several paths it gives the shortest that has no
    private name in it, if there is one.
    """
    return [(path, item) for path, item in walk(obj) if issubclass(type(item), nn.Parameter)]


def find_modules(obj: object) -> list[nn.Module]:
    """Every `nn.Module` that `obj` is or holds, submodules included, each once. Searches like `find_parameters`."""
    return find_instances(obj, nn.Module)


def find_instances(obj: object, kind: type[T]) -> list[T]:
    return [item for _, item in walk(obj) if issubclass(type(item), kind)]


def uncovered_parameters(obj: object) -> list[str]:
    """The paths of the trainable parameters in `obj` that none of the optimisers in `obj` would update."""
    found = list(walk(obj))
    covered = {id(each) for _, item in found if issubclass(type(item), Optimizer) for each in optimized(item)}
    return [
        path
        for path, item in found
        if issubclass(type(item), nn.Parameter) and item.requires_grad and id(item) not in covered
    ]


def restart_schedules(obj: object) -> None:
    """Put every `Scheduler` that `obj` holds back at its first step, as a new budget needs."""
    for scheduler in find_instances(obj, Scheduler):
        scheduler.load_state_dict({"steps": torch.tensor(0)})


def walk(root: object, seen: dict[int, Any] | None = None) -> Iterator[tuple[str, Any]]:
    # Breadth first and without recursion: short paths win, and a long chain cannot overflow the stack.
    public: deque[tuple[str, Any]] = deque([("", root)])
    private: deque[tuple[str, Any]] = deque()
    seen = {} if seen is None else seen  # holds each item, so that no id is reused
    while queue := public or private:
        path, item = queue.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        yield path, item
        for key, child in children(item):
            if type(child) not in ATOMS:
                name = str(key)
                (private if name.startswith("_") else queue).append((f"{path}.{name}" if path else name, child))


def children(item: Any) -> Iterator[tuple[object, Any]]:
    kind = type(item)  # `isinstance` would evaluate a `__class__` property
    if issubclass(kind, _OPAQUE):
        return
    if kind is MethodType:
        yield "__self__", item.__self__
        return
    if kind is partial:
        yield from (("func", item.func), ("args", item.args), ("keywords", item.keywords))
        return
    if issubclass(kind, dict):
        yield from dict.items(item)
    for container in (list, tuple, set, frozenset, deque):
        if issubclass(kind, container):
            yield from enumerate(container.__iter__(item))
    with contextlib.suppress(AttributeError):
        for key, value in object.__getattribute__(item, "__dict__").items():
            if key in _MODULE_TABLES and issubclass(kind, nn.Module):
                yield from value.items()
            else:
                yield key, value
    for base in kind.__mro__:
        if "__slots__" in vars(base):
            for key, slot in vars(base).items():
                if isinstance(slot, MemberDescriptorType):
                    with contextlib.suppress(AttributeError):  # an unset slot
                        yield key, slot.__get__(item)
