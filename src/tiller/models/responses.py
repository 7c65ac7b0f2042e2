"""Step responses of a model, and the gain, dead time and time constant that describe each."""

import dataclasses
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tiller.core.trees import Array
from tiller.models.results import Response
from tiller.simulation.dynamics import Dynamics

LONGEST = 2000
_FLAT, _NEARLY_FLAT, _SETTLED, _SLIGHT, _RISEN = 0.05, 0.2, 0.05, 0.03, 1 - np.exp(-1)


class Described(NamedTuple):
    response: Response
    """In steps and standardised units."""
    settling: int
    """The steps after which there is nothing new to see."""
    size: float
    """Its largest early change."""
    doubt: float
    """The half-width of the interval of its early part, as a share of `size`."""


def step_responses(dynamics: Dynamics, linear: Tensor, actions: int) -> Array:
    """(members, actions, readings, time): the answers of `linear` maps to a unit step at time 0, in standardised units.

    A step in the whole model would hold for one operating point only, and would carry a plant that integrates far out
    of the range in which the networks know anything.
    """
    structure, members = dynamics.structure, dynamics.structure.members
    slopes, transition = linear.double().numpy(), dynamics.transition.double().numpy()
    state = np.zeros((members, actions, structure.columns, structure.depth + 1))
    state[:, np.arange(actions), np.arange(-actions, 0), 0] = 1
    found = np.zeros((LONGEST + 1, members, actions, structure.readings))
    for time in range(LONGEST):
        state[:, :, : structure.readings, 0] = found[time]
        state[..., 1:] = (state.reshape(-1, structure.depth + 1) @ transition).reshape(*state.shape[:-1], -1)
        found[time + 1] = (found[time] + state[..., 1:].reshape(members, actions, -1) @ slopes).clip(-1e9, 1e9)
    return np.moveaxis(found, 0, -1)


def describe(curves: Array, history: int) -> Described:
    """From each member's response (members, time)."""
    mean, window = curves.mean(0), min(max(64, 4 * history), LONGEST // 2)
    flat, drift = _flat_from(mean, history, _FLAT, stays=True), 0.0
    end = window if flat is None else 2 * flat
    # Feedback acts on the early part of a response, so that is the part that must be known.
    size = float(np.abs(mean[: min(end, window) + 1]).max())
    doubt, peak = _margin(curves[:, min(end, window)]) / (size or 1), float(np.abs(mean[: end + 1]).max())
    if peak < _SLIGHT or not size:
        return Described(_with_gain(Response(kind="no effect"), curves[:, end]), window, size, doubt)
    if (flat is None or _margin(curves[:, end]) > peak / 2) and (ramp := _ramp(curves, window)):
        return Described(ramp, window, size, doubt)
    if flat is None:  # Short logs leave a fit free to drift slowly, long after the plant itself has settled.
        if (flat := _flat_from(mean, history, _NEARLY_FLAT, stays=False)) is None:
            return Described(Response(kind="does not settle"), window, size, doubt)
        drift = float(np.ptp(mean[flat : 2 * flat + 1]))
    response, settling = _settled(curves[:, : 2 * flat + 1])
    return Described(_with_gain(response, curves[:, 2 * flat], drift), settling, size, doubt)


def _ramp(curves: Array, window: int) -> Response | None:
    """The response of a measurement that integrates, if it keeps its slope."""
    mean, slopes = curves.mean(0), (curves[:, window] - curves[:, window // 2]) / (window - window // 2)
    slope, later = slopes.mean(), (mean[2 * window] - mean[window]) / window
    if not (_margin(slopes) < abs(slope) and 0.75 < later / slope < 1.33):
        return None
    rise = mean[: window // 2 + 1] * np.sign(slope)
    return _with_gain(
        Response(kind="integrates", dead_time=_dead_time(rise), inverse=_is_inverse(rise, curves)), slopes
    )


def _settled(curves: Array) -> tuple[Response, int]:
    """The times of a response that is over by its last step, and the steps that it takes to settle."""
    mean = curves.mean(0)
    peak = mean[np.abs(mean).argmax()]
    lasts = abs(mean[-1]) > abs(peak) / 5  # Otherwise it is a passing change, as of a speed.
    rise = mean / (mean[-1] if lasts else peak)
    rise = rise[: np.argmax(rise >= _RISEN) + 1]
    dead_time, crossing = _dead_time(rise), len(rise) - 2 + float(np.interp(_RISEN, rise[-2:], [0, 1]))
    time_constant = max(crossing - dead_time, 0.0) if lasts else None
    response = Response(
        kind="settles", dead_time=dead_time, time_constant=time_constant, inverse=_is_inverse(rise, curves)
    )
    return response, int(np.flatnonzero(np.abs(mean - mean[-1]) > _SETTLED * abs(peak)).max(initial=0)) + 1


def in_units(response: Response, gain: float, seconds: float) -> Response:
    """With gains multiplied by `gain`, and each step `seconds` long."""
    factors = dict.fromkeys(("gain", "gain_low", "gain_high"), gain / (seconds if response.kind == "integrates" else 1))
    factors |= dict.fromkeys(("dead_time", "time_constant"), seconds)
    known = {name: value * factor for name, factor in factors.items() if (value := getattr(response, name)) is not None}
    return dataclasses.replace(response, **known)


def _with_gain(response: Response, gains: Array, drift: float = 0.0) -> Response:
    gain, margin = float(gains.mean()), _margin(gains) + drift
    return dataclasses.replace(response, gain=gain, gain_low=gain - margin, gain_high=gain + margin)


def _margin(members: Array) -> float:
    """Half a 90% interval. Members differ as fits to other logs would, so averaging them does not shrink it."""
    from scipy.special import stdtrit

    return float(stdtrit(len(members) - 1, 0.95) * members.std(ddof=1) * np.sqrt(1 + 1 / len(members)))


def _flat_from(response: Array, history: int, share: float, *, stays: bool) -> int | None:
    """The first time from which it moves by under `share` for as long again. One that `stays` moves little later on."""
    for time in np.unique(np.geomspace(history + 4, LONGEST // 2, 100).astype(int)):
        slack = share * np.abs(response[: 2 * time + 1]).max()
        if (
            np.ptp(response[time : 2 * time + 1]) < slack < 1e6
            and np.ptp(response[time : 4 * time]) * stays < 2 * slack
        ):
            return int(time)
    return None


def _is_inverse(rise: Array, curves: Array) -> bool:
    worst = int(rise.argmin())
    return bool(rise[worst] < -0.08 * rise[-1] and _margin(curves[:, worst]) < abs(curves[:, worst].mean()))


def _dead_time(rise: Array) -> float:
    """The delay of the best fit of two lags. One lag alone would take the slow start of a second for dead time."""
    time, last = np.arange(len(rise), dtype=float), len(rise) - 1
    delays = np.arange(0, last - 0.5, max(0.25, last / 200))
    since = (time - delays[:, None]).clip(0)[:, :: max(last // 100, 1)]
    wanted, lags = rise[:: max(last // 100, 1)], np.geomspace(0.1, 20 * last, 24)[:, None, None]
    decays, (fast, slow) = lags * np.exp(-since / lags), np.triu_indices(len(lags), 1)
    shapes = 1 - (decays[slow] - decays[fast]) / (lags[slow] - lags[fast])
    explained = (shapes @ wanted).clip(0) ** 2 / np.square(shapes).sum(-1).clip(1e-30)
    # Among delays that fit equally well, as they do when a response is done in one step, the shortest counts.
    return float(delays[np.argmax(explained.max(0) >= explained.max() * (1 - 1e-9))])
