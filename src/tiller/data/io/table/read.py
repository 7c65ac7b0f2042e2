"""From the chunks of a table to episodes."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.core.specs import Box, Discrete, Spec, Specs
from tiller.core.trees import Array, Tree
from tiller.data.action_spaces import ids_as_integers
from tiller.data.dataset import Dataset
from tiller.data.io.buffers import row_bytes
from tiller.data.io.episodes import ReadContext, StepArrays, split_into_episodes
from tiller.data.io.table.chunk import Chunk
from tiller.data.io.table.column_roles import is_done
from tiller.data.io.table.scan import FLAGS, Scan
from tiller.data.io.table.sort import order_rows
from tiller.data.io.table.words import one_hot, one_hot_names
from tiller.data.spec_matching import conform_to_specs, recorded_specs

_TIME_LIKE = re.compile(
    r"^(date|time|date_?time|time_?stamp)(?![a-z])|^(created|recorded|logged)[ _]at$", re.IGNORECASE
)


def read_table(chunks: Iterable[Chunk], context: ReadContext, *, blank_flags: bool = False) -> Dataset:
    """With `blank_flags`, any row may lack its flags and its time, and not only one that closes an episode."""
    chunks = iter(chunks)
    if (first := next(chunks, None)) is None:
        raise TillerError(f"{context.source} is empty.")
    scan = Scan(first, context, blank_flags)
    scan.read(itertools.chain([first], chunks))
    used = {name for names in scan.parts.values() for name in names}
    if unused := [name for name in scan.header if name not in used]:
        context.notes.append(
            f"These columns are not used: {listed(unused, 30)}. Name any that matter with --columns.*."
        )
    context.notes.extend(_time_doubts(scan, context))
    for name, words in scan.words.items():
        context.notes.append(f"'{name}' holds the words {listed(sorted(words))}. Each becomes a reading of 0 or 1.")
    # Specs on record describe the file as it was written, and not another choice of its columns.
    record = None if {"observation", "action"} - _as_written(scan) else first.record

    data = split_into_episodes(_steps(scan, context, guess_ids=not record), context)
    data = dataclasses.replace(data, parts={part: tuple(names) for part, names in scan.parts.items()})
    if record:
        data = conform_to_specs(data, recorded_specs(record), "the spaces on record")
        return dataclasses.replace(data, action_owner=record["action_owner"])
    specs = {part: _named(getattr(data.specs, part), scan, part) for part in ("observation", "action")}
    return dataclasses.replace(data, specs=Specs(observation=specs["observation"], action=specs["action"]))


def _as_written(scan: Scan) -> set[str]:
    columns = {part: [name for name, path in scan.header.items() if path[0] == part] for part in scan.parts}
    return {part for part, names in scan.parts.items() if set(names) == set(columns[part])}


def _steps(scan: Scan, context: ReadContext, guess_ids: bool) -> StepArrays:
    never = np.zeros(scan.rows, bool)
    terminated, truncated, starts = (scan.arrays.get((part,), never) for part in FLAGS)
    closing = scan.arrays["closing",]
    order, last = order_rows(
        scan, terminated | truncated | closing | np.roll(starts, -1), context.source, context.notes
    )
    if order is not None:
        terminated, truncated, starts, closing = (flags[order] for flags in (terminated, truncated, starts, closing))
    last |= np.roll(starts, -1)

    step_rows, closed = order, None
    if closing.any():
        rows = np.arange(scan.rows) if order is None else order
        _require_closing_rows_last(scan, rows, closing, last, terminated | truncated, context.source)
        # What a closing row says of the episode's end belongs to the step before it.
        closed, kept = np.roll(closing, -1), ~closing
        terminated, truncated, last = (
            (each | (closed & np.roll(each, -1)))[kept] for each in (terminated, truncated, last)
        )
        step_rows, closed = rows[kept], closed[kept]
        if not (scan.first.record or scan.first.is_episode):
            context.notes.append(
                f"{closing.sum():,} rows, first {scan.places(rows[closing.argmax()])}, have no action and no reward."
                " Each is taken as its episode's final observation, and is not counted as a step."
            )
    locate = _Located(scan.places, step_rows)
    terminated, truncated = _endings(scan, context, terminated, truncated, last, closed, locate)

    def take(key: tuple[str, ...], rows: Array | None) -> Array:
        values = scan.arrays.pop(key)
        if rows is None:
            return values
        count = max(2**22 // row_bytes(values), 1)
        return context.allocator.join(values.take(rows[at : at + count], 0) for at in range(0, len(rows), count))

    actions, spec = take(("action",), step_rows), None
    if scan.labels:
        labels, numbers = np.unique(np.array(list(scan.labels), object), return_inverse=True)
        actions, spec = numbers[actions], Discrete(len(labels), labels=tuple(labels))
    elif guess_ids:
        actions = ids_as_integers(actions)
    return StepArrays(
        observations=_tree(scan, "observation", lambda key: take(key, order)),
        next_observations=_tree(scan, "next_observation", lambda key: take(key, order)),
        action_masks=take(("action_mask",), order) if "action_mask" in scan.parts else None,
        actions=actions,
        rewards=take(("reward",), step_rows),
        terminated=terminated,
        truncated=truncated,
        closed=closed,
        action_spec=spec,
        locate=locate,
    )


@dataclasses.dataclass(frozen=True)
class _Located:
    places: Callable[[int], str]
    rows: Array | None

    def __call__(self, step: int) -> str:
        return self.places(step if self.rows is None else int(self.rows[step]))


def _require_closing_rows_last(
    scan: Scan, rows: Array, closing: Array, last: Array, flagged: Array, source: str
) -> None:
    follows_step = ~np.roll(last | closing, 1)
    if (wrong := closing & ~(follows_step & (last | flagged | np.roll(flagged, 1)))).any():
        raise TillerError(
            f"{source}: columns '{scan.parts['action'][0]}' and '{scan.parts['reward'][0]}' are empty in"
            f" {scan.places(rows[wrong.argmax()])}. Only a row that holds an episode's final observation may lack them."
        )


def _endings(
    scan: Scan,
    context: ReadContext,
    terminated: Array,
    truncated: Array,
    last: Array,
    closed: Array | None,
    locate: Callable[[int], str],
) -> tuple[Array, Array]:
    """The flags, with an end wherever an id or a file has one, and with time limits told from terminations."""
    parts, notes, flagged = scan.parts, context.notes, terminated | truncated
    if "episode" in parts or scan.first.is_episode:
        if (early := flagged & ~last).any():
            notes.append(
                f"At {early.sum():,} rows, first {locate(int(early.argmax()))}, an end flag is set but the episode's"
                " id goes on. Episodes are split there."
            )
    elif parts.keys() & {"terminated", "truncated"}:
        if (unflagged := last & ~flagged).any() and "episode_start" not in parts:
            notes.append(
                f"{unflagged.sum():,} episodes have no end flag, first at {locate(int(unflagged.argmax()))}. They are"
                " kept, as truncated."
            )
    elif last.sum() <= len(scan.places.files) and not ("episode_start" in parts or context.columns.episode_length):
        notes.append(
            "No id or flag shows where episodes end, so each file is taken as one. Otherwise, use --columns.episode,"
            " --columns.terminated, --columns.truncated or --columns.episode-length."
        )
    ends = flagged | last if closed is None else flagged | last | closed

    name = parts.get("terminated", [""])[0]
    if not name and "truncated" not in parts:
        notes.append(
            "No flag shows that a task ended, so every episode counts as truncated. If there is one, name it with"
            " --columns.terminated."
        )
    elif "truncated" in parts:
        if is_done(name) and (both := int((terminated & truncated).sum())):
            notes.append(
                f"{both:,} episodes end with both '{name}' and '{parts['truncated'][0]}', and count as truncated."
            )
            terminated = terminated & ~truncated
    elif (is_done(name) or name.lower() == "terminal") and not context.columns.terminated and terminated.any():
        terminated = _without_time_limits(terminated, np.flatnonzero(ends), name, notes)
    return terminated, ends & ~terminated


def _without_time_limits(done: Array, ends: Array, name: str, notes: list[str]) -> Array:
    """A lone flag marks a time limit where it always fires at one length, or at the longest more than at any other."""
    lengths, fired = np.diff(ends, prepend=-1), done[ends]
    limit = int(lengths.max())
    longest, (_, others) = lengths == limit, np.unique(lengths[fired & (lengths < limit)], return_counts=True)
    if limit > 1 and fired[longest].all() and longest.sum() > max(others.max(initial=0), 2 if len(others) else 1):
        notes.append(
            f"'{name}' fires after exactly {limit:,} steps in {longest.sum():,} of {len(ends):,} episodes, which is"
            f" taken as a time limit, so they count as truncated. If the task ended there, use"
            f" --columns.terminated {name}."
        )
        done = done.copy()
        done[ends[longest]] = False
    elif is_done(name):
        notes.append(
            f"'{name}' is taken to mean that the task ended. If it marks a time limit, use --columns.truncated {name}."
        )
    return done


def _tree(scan: Scan, part: str, take: Callable[[tuple[str, ...]], Array]) -> Tree:
    """One array, or where lists and structs are among several columns, a dict under the observations' names."""
    if part not in scan.parts:
        return None
    if (part,) in scan.arrays:
        return one_hot(take((part,)), scan.parts["observation"], scan.words)
    if scan.words:
        raise TillerError(f"The observation '{next(iter(scan.words))}' holds words, which cannot go beside lists.")
    paths = [scan.header[name] for name in scan.parts["observation"]]
    if len({path[0] for path in paths}) == 1:
        paths = [path[1:] for path in paths]
    tree: dict[str, Any] = {}
    for path, name in sorted(zip(paths, scan.parts[part], strict=True)):
        if not path:
            return take((part, name))
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = take((part, name))
    return tree


def _named(spec: Spec, scan: Scan, part: str) -> Spec:
    names = one_hot_names(scan.parts[part], scan.words)
    if isinstance(spec, Box) and spec.shape == (len(names),) and not any(scan.shapes.get(name) for name in names):
        return Box(spec.shape, spec.low, spec.high, spec.dtype, names)
    return spec


def _time_doubts(scan: Scan, context: ReadContext) -> Iterator[str]:
    """Rows in the wrong order teach the wrong dynamics, and nothing else would show it."""
    if context.columns.time is not None:
        return
    if scan.parts.get("time") == ["T"]:
        yield "'T' is taken as the time, and orders the rows. If it is a temperature, add --columns.time \"\"."
    elif "time" not in scan.parts and (name := next(filter(_TIME_LIKE.search, scan.header), None)):
        yield (
            f"'{name}' looks like a time, but the rows are taken in the order of the file. If that is not oldest first,"
            " name it with --columns.time."
        )
