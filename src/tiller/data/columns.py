"""Which columns of a table play which part."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence

from tiller.core.config import require_known, settings
from tiller.core.errors import TillerError

_INDEXED = r"([\W_].*|\d+)?"
_OBSERVATION = rf"(obs|observations?|states?){_INDEXED}"
_USUAL_NAMES = {
    "observation": _OBSERVATION,
    "action": rf"(act|actions?){_INDEXED}",
    "reward": r"rewards?|rew",
    "episode": r"(episode|eps|ep|trajectory|traj)([\W_]?(id|index|number))?",
    "time": r"t|time|timestamp|(time[\W_]?)?step",
    "terminated": r"terminated|terminals?|terminations?|dones?",
    "truncated": r"truncated|truncations?|timeouts?",
    "next_observation": rf"(next|new)[\W_]?{_OBSERVATION}",
}


@settings
class Columns:
    """Names or patterns (such as "temp_*") of a table's columns, in any letter case. Usual names need no mention."""

    observation: tuple[str, ...] = ()
    """What was measured before acting. Usually obs*, observation* or state*."""
    action: tuple[str, ...] = ()
    """What was done. Usually act or action*."""
    reward: str | None = None
    """What the action earned."""
    episode: str | None = None
    """An id that the rows of one episode share."""
    time: str | None = None
    """A number or ISO date that orders the rows of each episode, given an episode id."""
    terminated: str | None = None
    """A flag: the task ended with this step. Usually terminated, terminal or done."""
    truncated: str | None = None
    """A flag: the episode was cut short after this step. Usually truncated or timeout."""
    next_observation: tuple[str, ...] = ()
    """What was measured after acting, in the order of the observations. Usually next_obs*."""


def assign_columns(header: Sequence[str], columns: Columns, source: str) -> dict[str, list[str]]:
    """The names in `header` for each part. What the user names is assigned first, and usual names fill the rest."""
    parts: dict[str, list[str]] = {}
    for part, given in dataclasses.asdict(columns).items():
        patterns = [given] if isinstance(given, str) else given or ()
        parts[part] = list(dict.fromkeys(name for pattern in patterns for name in _matches(pattern, header, source)))
    named = [name for names in parts.values() for name in names]
    for part, usual in _USUAL_NAMES.items():
        parts[part] = parts[part] or [
            name for name in header if name not in named and re.fullmatch(usual, name.strip(), re.IGNORECASE)
        ]
    for part, names in parts.items():
        if not names and part in ("observation", "action", "reward"):
            raise TillerError(
                f"{source} has no {part} column. Name it with --columns.{part}; the columns are: {', '.join(header)}."
            )
        if len(names) > 1 and part not in ("observation", "action", "next_observation"):
            raise TillerError(
                f"{source}: {' and '.join(names)} could each be the {part}. Choose with --columns.{part}."
            )
    if clash := set(parts["observation"]) & {*parts["action"], *parts["reward"]}:
        raise TillerError(f"{source}: the column '{min(clash)}' is named as an observation and as an action or reward.")
    return parts


def _matches(pattern: str, header: Sequence[str], source: str) -> list[str]:
    wanted = pattern.strip().lower()
    # An exact name comes first, since "speed [m/s]" is also a pattern.
    found = [name for name in header if name.strip().lower() == wanted]
    found = found or [name for name in header if fnmatch.fnmatchcase(name.strip().lower(), wanted)]
    if not found:
        require_known(pattern, header, f"a column of {source}")
    return found
