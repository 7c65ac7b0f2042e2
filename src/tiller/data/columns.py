"""Which columns of a table play which part."""

import dataclasses
import fnmatch
import itertools
import re
from collections.abc import Sequence

from tiller.core.config import require_known, settings
from tiller.core.errors import TillerError

_SUFFIX = r"([\W_].*|\d+)?"
_OBSERVATION = rf"(obs|observations?|states?){_SUFFIX}"
_ACTION = r"(act|actions?)"
_USUAL_NAMES = {
    "observation": _OBSERVATION,
    "action": _ACTION + _SUFFIX,
    "reward": r"rewards?|rew",
    "episode": r"(episode|eps|ep|trajectory|traj)([\W_]?(id|index|number))?",
    "time": r"t|time|timestamp|(time[\W_]?)?step",
    "terminated": r"terminated|terminals?|terminations?",
    "truncated": r"truncated|truncations?|timeouts?",
}
# Words that make a column something other than what its name starts with, as in state_next or action_prob.
_OTHER_MEANINGS = {
    "observation": r"next|new|prev|previous",
    "action": r"next|prev|previous|(log)?prob(s|ability|abilities)?|logp|logits?|propensity|masks?|dist",
}
_NEXT = r"^(next|new)[\W_]?|[\W_](next|new)(?![a-z])"
_VECTORS = ("observation", "action", "next_observation")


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
    """What was measured after acting, in the order of the observations. Usually next_obs* or obs_next*."""


def assign_columns(header: Sequence[str], columns: Columns, source: str) -> dict[str, list[str]]:
    """The names in `header` for each part that has any. What the user names comes first, then usual names."""
    parts: dict[str, list[str]] = {}
    for part, given in dataclasses.asdict(columns).items():
        patterns = [given] if isinstance(given, str) else given or ()
        parts[part] = list(dict.fromkeys(name for pattern in patterns for name in _matches(pattern, header, source)))
    if parts["time"] and not parts["episode"] and not _usual("episode", header):
        raise TillerError(f"{source}: --columns.time orders the rows of each episode, so it needs --columns.episode.")
    free = [name for name in header if not any(name in names for names in parts.values())]
    if not parts["action"]:
        _require_one_kind_of_action(_usual("action", free), source)
    for part in _USUAL_NAMES:
        if part != "time" or parts["episode"]:
            parts[part] = parts[part] or _usual(part, free)
    parts["next_observation"] = parts["next_observation"] or _successors(parts["observation"], free, source)
    # Beside a flag for termination, "done" adds only the episodes that were cut short.
    ending = "truncated" if parts["terminated"] else "terminated"
    parts[ending] = parts[ending] or [name for name in free if is_done(name)]
    for part, names in parts.items():
        if not names and part in ("observation", "action", "reward"):
            raise TillerError(
                f"{source} has no {part} column. Name it with --columns.{part}; the columns are: {', '.join(header)}."
            )
        if len(names) > 1 and part not in _VECTORS:
            raise TillerError(
                f"{source}: {' and '.join(names)} could each be the {part}. Choose with --columns.{part}."
            )
    for one, other in itertools.combinations((*_VECTORS, "reward"), 2):
        if clash := set(parts[one]) & set(parts[other]):
            raise TillerError(f"{source}: the column '{min(clash)}' is named as both the {one} and the {other}.")
    return {part: names for part, names in parts.items() if names}


def is_done(name: str) -> bool:
    """Whether a flag has the name that, by convention, marks every end of an episode, time limits included."""
    return name.lower() in ("done", "dones")


def _usual(part: str, header: Sequence[str]) -> list[str]:
    found = [name for name in header if re.fullmatch(_USUAL_NAMES[part], name.lower())]
    if other := _OTHER_MEANINGS.get(part):
        found = [name for name in found if not re.search(rf"(?<![a-z])({other})(?![a-z])", name.lower())]
    return _by_number(found)


def _require_one_kind_of_action(names: list[str], source: str) -> None:
    plain = [name for name in names if re.fullmatch(rf"{_ACTION}[\W_\d]*", name.lower())]
    if plain and (worded := [name for name in names if name not in plain]):
        raise TillerError(
            f"{source}: '{worded[0]}' may or may not be a part of the action, beside '{plain[0]}'."
            " Name the action's columns with --columns.action."
        )


def _successors(observations: list[str], header: Sequence[str], source: str) -> list[str]:
    """The columns that are named as `observations` are but for the word "next", in the same order."""
    by_stem = {re.sub(_NEXT, "", name.lower()): name for name in header if re.search(_NEXT, name.lower())}
    if all(name.lower() in by_stem for name in observations):
        return [by_stem[name.lower()] for name in observations]
    found = _by_number([name for stem, name in by_stem.items() if re.fullmatch(_OBSERVATION, stem)])
    # Names such as observation_0 and next_obs_0 still pair up by what follows the first word.
    by_suffix = {_suffix(re.sub(_NEXT, "", name.lower())): name for name in found}
    if all(_suffix(name) in by_suffix for name in observations):
        return [by_suffix[_suffix(name)] for name in observations]
    if any(_suffix(name) in by_suffix for name in observations):
        raise TillerError(
            f"{source}: only some of the observations have a next observation ({', '.join(found)})."
            " Name one for each with --columns.next-observation."
        )
    return []


def _suffix(name: str) -> str:
    return re.sub(r"^(observations?|obs|states?)[\W_]?", "", name.lower())


def _by_number(names: list[str]) -> list[str]:
    """Names that differ only in their numbers go in numeric order, since tools often sort obs_10 before obs_2."""
    if len({re.sub(r"\d+", "", name.lower()) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])


def _matches(pattern: str, header: Sequence[str], source: str) -> list[str]:
    wanted = pattern.strip().lower()
    # An exact name comes first, since "speed [m/s]" is also a pattern.
    found = [name for name in header if name.strip().lower() == wanted]
    found = found or [name for name in header if fnmatch.fnmatchcase(name.strip().lower(), wanted)]
    if not found:
        require_known(pattern, header, f"a column of {source}")
    return _by_number(found)
