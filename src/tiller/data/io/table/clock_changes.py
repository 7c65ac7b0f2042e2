"""From local times to times that never go back, across the changes of summer time."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from tiller.core.trees import Array

_HOUR, _DAY, _QUARTER = 3600, 86400, 900
_EPOCH = datetime.datetime(1970, 1, 1)
_AUTUMN_MONTHS = (2, 3, 4, 9, 10, 11)  # In either hemisphere.


def steady_times(times: Array, groups: Array, zone: str | None, notes: list[str], *, per_tag: bool = False) -> Array:
    """`times` are local and in the file's order. Each of `groups` is an episode, or with `per_tag` a tag.

    An hour comes twice in autumn, and only the order of the rows tells the two apart. Without a `zone`, that change is
    recognised as a step back of one hour, at night.
    """
    order = np.argsort(groups, kind="stable")
    if np.count_nonzero((steps := np.diff(times[order])) < 0) > np.count_nonzero(steps > 0):
        order = order[::-1]
    local, groups = times[order], groups[order]
    first, second = _zone_offsets(local, zone) if zone else _guessed_offsets(local, groups, notes)
    twice = np.flatnonzero(first > second)
    nights = np.stack([groups[twice], _night(local[twice])], 1)
    repeated, unclear = set[float](), list[Array]()
    for rows in np.split(twice, np.flatnonzero(np.diff(nights, axis=0).any(1)) + 1) if len(twice) else ():
        again = rows[1:][local[rows[1:]] <= np.maximum.accumulate(local[rows[:-1]])]
        first[again] = second[again]
        if len(again):
            repeated.add(_night(local[rows[0]]))
        else:
            unclear.append(rows)
    for rows in (rows for rows in unclear if per_tag and _night(local[rows[0]]) in repeated):
        first[rows] = second[rows]  # The later of the two, so that no value comes from the future.
        note = f"The time {as_date(local[rows[0]])} came twice, and a record that shows it is taken as the later one."
        notes += [note] * (note not in notes)
    steady = np.empty_like(times)
    steady[order] = local - first
    return steady


def as_date(seconds: float) -> datetime.datetime:
    return _EPOCH + datetime.timedelta(seconds=round(float(seconds), 3))


def _night(local: Any) -> Any:
    return (local + _DAY / 2) // _DAY


def _zone_offsets(local: Array, zone: str) -> tuple[Array, Array]:
    """Seconds east of UTC, the first and the second time that the clock shows each of these."""
    quarters, which = np.unique(np.nan_to_num(local, posinf=0) // _QUARTER, return_inverse=True)
    moments = [as_date(quarter * _QUARTER).replace(tzinfo=zoneinfo.ZoneInfo(zone)) for quarter in quarters]
    first, second = ([moment.replace(fold=fold).utcoffset() for moment in moments] for fold in (0, 1))
    return np.array(first, "m8[s]").astype(float)[which], np.array(second, "m8[s]").astype(float)[which]


def _guessed_offsets(local: Array, groups: Array, notes: list[str]) -> tuple[Array, Array]:
    first, second, steps = np.zeros_like(local), np.zeros_like(local), np.diff(local)
    back = np.flatnonzero((steps < 0) & (steps > -_HOUR) & (np.diff(groups) == 0))
    ends = set[float]()
    for row in back if len(back) <= 100 * len(np.unique(groups[back])) else ():  # More than that is disorder.
        start = local[row + 1] // _HOUR * _HOUR
        usual = np.median(np.abs(steps[max(row - 50, 0) : row + 50]))
        whole_hour = local[row] < start + _HOUR and steps[row] + _HOUR <= 3 * usual and 6 * usual <= _HOUR
        if whole_hour and (start + _HOUR) % _DAY <= 4 * _HOUR and as_date(start).month in _AUTUMN_MONTHS:
            ends.add(start + _HOUR)
    for end in sorted(ends):
        first -= _HOUR * (local >= end)
        second -= _HOUR * (local >= end - _HOUR)
        note = (
            f"The clock goes back an hour at {as_date(end)}. That is taken as the end of summer time, and the rows keep"
            " their order. Name the time zone to be sure: `timezone` in a task, or else --columns.timezone."
        )
        notes += [note] * (note not in notes)
    return first, second
