"""The execution mode: why a module is being called. This is the library's one piece of ambient state."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias, get_args

from tiller.core.errors import TillerError

Mode: TypeAlias = Literal["rollout", "replay", "eval", "pretrain", "other"]

_MODES = get_args(Mode)
_mode: ContextVar[Mode] = ContextVar("tiller_execution_mode", default="other")


def current_mode() -> Mode:
    """The mode that the innermost `execution_mode` of this thread has set, or "other" outside any."""
    return _mode.get()


@contextmanager
def execution_mode(name: Mode) -> Iterator[None]:
    """Set the mode for a `with` block, or for each call of a decorated function.

    A running normaliser can then learn while `current_mode() == "rollout"`, and hold still in "replay" and "eval".
    """
    if name not in _MODES:
        raise TillerError(f"The execution mode must be one of {', '.join(_MODES)}, got {name!r}.")
    token = _mode.set(name)
    try:
        yield
    finally:
        _mode.reset(token)
