"""What code that may be recorded for replay can tell the recorder. With none at work, nothing here has any effect."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Listener(Protocol):
    def refuse(self, reason: str) -> None: ...

    def call_whole(self, function: Callable[..., Any], arguments: tuple[Any, ...], *, in_place: bool) -> Any: ...


recorder: ContextVar[Listener | None] = ContextVar("tiller_recorder", default=None)


def refuse_replay(reason: str) -> None:
    """Say that the code being recorded depends on something that a replay would freeze."""
    if active := recorder.get():
        active.refuse(reason)


def opaque(function: _Function) -> _Function:
    """Have each replay call `function` itself, which may then read values, use NumPy or raise.

    It takes positional arguments, and gives new tensors of fixed shapes or None. If its name ends in an underscore,
    it may change its first argument in place.
    """

    @functools.wraps(function)
    def wrapper(*arguments: Any) -> Any:
        if active := recorder.get():
            return active.call_whole(function, arguments, in_place=function.__name__.endswith("_"))
        return function(*arguments)

    return cast(_Function, wrapper)
