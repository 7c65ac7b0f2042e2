"""The errors that Tiller raises on purpose."""

import difflib
import os
from collections.abc import Iterable


class TillerError(ValueError):
    """A mistake in the user's input. The message names the cause, and the command prints it without a traceback."""


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity turned up in a computation."""


class RankLostError(ConnectionError):
    """Another process of a distributed run has died, or has not answered in time."""


def _likeness(first: str, second: str) -> float:
    return difflib.SequenceMatcher(None, first, second).ratio()


def require_known(name: str, known: Iterable[str], what: str) -> None:
    """Refuse a name that is not among `known`, offering the nearest one or else the whole list."""
    choices = list(known)
    if name not in choices:
        near = difflib.get_close_matches(name, choices, n=10)
        # Tags of one loop are often equally near. Then the one that begins the same way is the likelier.
        near.sort(key=lambda each: (-_likeness(each, name), -len(os.path.commonprefix([each, name]))))  # noqa: RUF071
        hint = f"Did you mean '{near[0]}'?" if near else f"The choices are: {', '.join(choices) or 'none'}."
        raise TillerError(f"'{name}' is not {what}. {hint}")
