"""Which columns of a table play which part."""

import fnmatch
import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from tiller.core.errors import TillerError, require_known
from tiller.core.messages import listed
from tiller.data.columns import PARTS, Columns, flag
from tiller.tasks.expressions import fold

_SUFFIX = r"([\W_].*|\d+)?"
_OBSERVATION = rf"(obs|observations?|states?){_SUFFIX}"
_ACTION = r"(acts?|actions?)"
_COUNTER = r"t|(time[\W_]?)?step|(step|frame|transition)[\W_]?(id|index|number)"
_USUAL_NAMES = {
    "observation": _OBSERVATION,
    "action": _ACTION + _SUFFIX,
    "reward": r"rewards?|rews?",
    "episode": r"(episode|eps|ep|trajectory|traj)([\W_]?(id|index|number))?",
    "time": rf"{_COUNTER}|time|date|(date[\W_]?time)|time[\W_]?stamp",
    "terminated": r"terminateds?|(is[\W_])?terminals?|terminations?",
    "truncated": r"truncateds?|truncations?|time[\W_]?outs?",
    "episode_start": r"episode[\W_]?starts?|is[\W_]first",
    "action_mask": r"action[\W_]?masks?",
}
# Words that make a column something other than what its name starts with, as in state_next or action_prob.
_OTHER_MEANINGS = {
    "observation": r"next|new|prev|previous|state_(in|out)_\d+",  # The last is RLlib's recurrent state.
    "action": r"next|prev|previous|(log)?prob(s|ability|abilities)?|logp|logits?|propensity|masks?|dist",
}
_NEXT = r"^(next|new)[\W_]?|[\W_](next|new)(?![a-z])"
_VECTORS = ("observation", "action", "next_observation", "action_mask")

Header = Mapping[str, tuple[str, ...]]
"""Each column's name, with the path that leads to it through any structs."""


def infer_roles(
    header: Header, columns: Columns, source: str, *, readings: Collection[str] = (), dates: Collection[str] = ()
) -> dict[str, list[str]]:
    """The names in `header` for each part that has any. What the user names comes first, then usual names.

    The cells have shown that `readings` are no time, whatever their names, and that `dates` are no observation.
    """
    the_rest = "*" in columns.observation
    parts, exact = dict[str, list[str]](), {name.lower(): name for name in header}
    for part in PARTS:
        given = getattr(columns, part)
        patterns = [pattern for pattern in ([given] if isinstance(given, str) else given or ()) if pattern]
        patterns = [pattern for pattern in patterns if (part, pattern) != ("observation", "*")]
        if part == "time" and patterns and patterns[0].lower() not in exact:
            patterns = [pattern.strip() for pattern in patterns[0].split("+")]
        found = ([pattern] if pattern in header else _matches(pattern, exact, source) for pattern in patterns)
        parts[part] = list(dict.fromkeys(itertools.chain.from_iterable(found)))
    free = _without(header, parts)
    if not parts["action"]:
        _require_one_kind_of_action(_usual("action", free), source)
    for part in _USUAL_NAMES:
        if getattr(columns, part) in (None, ()):
            parts[part] = [name for name in _usual(part, free) if name not in readings]
    if len(parts["time"]) > 1 and not columns.time:  # A counter has no ties, and a clock may.
        parts["time"] = [name for name in parts["time"] if is_counter(name)][:1] or parts["time"]
        parts["time"].sort(key=str.lower)  # The date, and then the time of day.
    # Beside a flag for termination, "done" adds only the episodes that were cut short.
    ending = "truncated" if parts["terminated"] else "terminated"
    if getattr(columns, ending) is None:
        parts[ending] = parts[ending] or [name for name in free if is_done(name)]
    if the_rest:
        rest = [name for name in _without(header, parts) if name not in dates]
        keys = set(map(str.lower, rest))
        parts["observation"] += [name for name in rest if _stem(name) == name.lower() or _stem(name) not in keys]
    parts["next_observation"] = parts["next_observation"] or successors(parts["observation"], free, source)
    _require_valid_roles(parts, header, columns, source)
    return {part: names for part, names in parts.items() if names}


def is_done(name: str) -> bool:
    """Whether a flag has the name that, by convention, marks every end of an episode, time limits included."""
    return name.lower() in ("done", "dones")


def is_counter(name: str) -> bool:
    """Whether a time column counts steps."""
    return bool(re.fullmatch(_COUNTER, name.lower()))


def is_usual(part: str, name: str) -> bool:
    return bool(re.fullmatch(_USUAL_NAMES[part], name.lower()) and _usual(part, {name: (name,)}))


def bare_name(column: str) -> str:
    """A column's name without letter case, spacing, or a unit or an index in brackets. Synonyms become one word."""
    name = re.sub(r"(?<=.) ?(\[[^][]*\]|\([^()]*\))$", "", fold(column))
    return "obs" if re.fullmatch("observations?|states?", name) else "action" if re.fullmatch(_ACTION, name) else name


def names_reward(cell: str, columns: Columns) -> bool:
    name, given = cell.strip().lower(), (columns.reward or "").strip().lower()
    return name == given or fnmatch.fnmatchcase(name, given) if given else is_usual("reward", name)


def _require_valid_roles(parts: Mapping[str, list[str]], header: Header, columns: Columns, source: str) -> None:
    for part, names in parts.items():
        if not names and part in ("observation", "action"):
            raise TillerError(
                f"{source} has no {part} column. Name it with {flag(part)}; the columns are: {listed(header, 40)}."
            )
        is_joined = part == "time" and ("+" in (columns.time or "") or list(map(str.lower, names)) == ["date", "time"])
        if len(names) > 1 and part not in _VECTORS and not is_joined:
            raise TillerError(
                f"{source}: {' and '.join(names[:4])} could each be the {part}. Choose with {flag(part)}."
            )
    for one, other in itertools.combinations(("observation", "action", "next_observation", "reward"), 2):
        if clash := set(parts[one]) & set(parts[other]):
            raise TillerError(f"{source}: the column '{min(clash)}' is named as both the {one} and the {other}.")
    if len(parts["next_observation"]) not in (0, len(parts["observation"])):
        raise TillerError(f"{source}: {flag('next_observation')} must name one column for each observation.")


def _without(header: Header, parts: Mapping[str, list[str]]) -> Header:
    taken = set(itertools.chain.from_iterable(parts.values()))
    return {name: path for name, path in header.items() if name not in taken}


def _usual(part: str, header: Header) -> list[str]:
    """The fields of a struct all go by the struct's name."""
    found = [name for name in header if re.fullmatch(_USUAL_NAMES[part], header[name][0].lower())]
    if other := _OTHER_MEANINGS.get(part):
        found = [name for name in found if not re.search(rf"(?<![a-z])({other})(?![a-z])", header[name][0].lower())]
    return _by_number(found)


def _require_one_kind_of_action(names: list[str], source: str) -> None:
    plain = dict.fromkeys(name for name in names if re.fullmatch(rf"{_ACTION}[\W_\d]*", name.lower()))
    if plain and (worded := [name for name in names if name not in plain]):
        raise TillerError(
            f"{source}: '{worded[0]}' may or may not be a part of the action, beside '{next(iter(plain))}'."
            " Name the action's columns with --columns.action."
        )


def successors(observations: list[str], header: Header, source: str) -> list[str]:
    """The columns that are named as `observations` are but for the word "next", in the same order."""
    by_stem = {_stem(name): name for name in header if re.search(_NEXT, header[name][0].lower())}
    if all(name.lower() in by_stem for name in observations):
        return [by_stem[name.lower()] for name in observations]
    # Names such as observation_0 and next_obs_0 still pair up by what follows the first word.
    by_suffix = {_suffix(stem): name for stem, name in by_stem.items() if re.fullmatch(_OBSERVATION, stem)}
    if all(_suffix(name) in by_suffix for name in observations):
        return [by_suffix[_suffix(name)] for name in observations]
    if any(_suffix(name) in by_suffix for name in observations):
        raise TillerError(
            f"{source}: only some of the observations have a next observation ({listed(by_suffix.values())})."
            " Name one for each with --columns.next-observation."
        )
    return []


def _stem(name: str) -> str:
    return re.sub(_NEXT, "", name.lower(), count=1)


def _suffix(name: str) -> str:
    return re.sub(r"^(observations?|obs|states?)[\W_]?", "", name.lower())


def _by_number(names: Iterable[str]) -> list[str]:
    """Names that differ only in their numbers go in numeric order, since tools often sort obs_10 before obs_2."""
    names = list(names)
    if len({re.sub(r"\d+", "", name.lower()) for name in names}) > 1:
        return names
    return sorted(names, key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])


def _matches(pattern: str, exact: Mapping[str, str], source: str) -> Sequence[str]:
    wanted = pattern.strip().lower()
    if wanted in exact:  # This comes first, since "speed [m/s]" is also a pattern.
        return [exact[wanted]]
    found = [name for key, name in exact.items() if fnmatch.fnmatchcase(key, wanted) or key.startswith(f"{wanted}.")]
    if not found:
        require_known(pattern, itertools.islice(exact.values(), 200), f"a column of {source}")
    return _by_number(found)
