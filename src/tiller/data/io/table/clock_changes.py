"""From local times to times that never go back, across the changes of summer time."""

import datetime
import zoneinfo
from typing import Any

import numpy as np

from tiller.core.trees import Array

_HOUR, _DAY, _QUARTER = 3600, 86400, 900
_EPOCH = datetime.datetime(1970, 1, 1)
_USUAL_ZONES = (
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Africa/Cairo", "Asia/Jerusalem"),
    *("America/New_York", "America/Mexico_City", "America/Santiago", "America/Sao_Paulo"),
    *("Australia/Sydney", "Pacific/Auckland"),
)
"""One for each rule of summer time that many plants have lived under."""


def steady_times(times: Array, groups: Array, zone: str | None, notes: list[str], *, per_tag: bool = False) -> Array:
    """`times` are local and in the file's order. Each of `groups` is an episode, or with `per_tag` a tag.

    An hour comes twice in autumn, and only the order of the rows tells the two apart. Without a `zone`, that change is
    recognised as an hour that is logged twice, in a night when the clocks go back somewhere.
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
        if len(back := np.flatnonzero(np.diff(local[rows]) < 0)) == 1:  # Other repeats are then copies of a row.
            again = rows[back[0] + 1 :]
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


def may_come_twice(local: float) -> bool:
    """Whether clocks somewhere showed this time twice."""
    moments = (as_date(local).replace(tzinfo=zoneinfo.ZoneInfo(zone)) for zone in _USUAL_ZONES)
    return any(moment.replace(fold=1).timestamp() > moment.timestamp() for moment in moments)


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
    again = np.flatnonzero((steps <= 0) & (steps > -_HOUR) & (np.diff(groups) == 0))
    hours = local[again + 1] // _HOUR * _HOUR
    ends = set[float]()
    for start in filter(may_come_twice, np.unique(hours[(hours + _HOUR) % _DAY <= 4 * _HOUR])):
        for group in np.unique(groups[again[hours == start]]):
            own = local[np.searchsorted(groups, group) : np.searchsorted(groups, group, "right")]
            if _is_logged_twice(own[np.abs(own - start) < 6 * _HOUR] - start):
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


def _is_logged_twice(times: Array) -> bool:
    """Of the hour from 0. A row that is out of place, or a copy, does not make a second hour."""
    inside = (times >= 0) & (times < _HOUR)
    hour, steps = times[inside], np.diff(times)
    outer = np.abs(steps[~inside[1:] | ~inside[:-1]])
    usual = np.median(outer if len(outer) > 2 else np.abs(steps))
    if len(back := np.flatnonzero(np.diff(hour) < 0)) == 1:
        crossing = hour[back[0] + 1] - hour[back[0]] + _HOUR
        return bool(crossing <= 3 * usual and (6 * usual <= _HOUR or len(hour) * usual > 1.4 * _HOUR))
    # An export that is sorted by local time, or one with a row an hour, has each time twice running.
    others = times[~inside]
    is_paired = len(hour) >= 1.9 * len(np.unique(hour)) and len(others) < 1.1 * len(np.unique(others))
    return bool(not len(back) and is_paired and usual and len(hour) * usual > 1.4 * _HOUR)
