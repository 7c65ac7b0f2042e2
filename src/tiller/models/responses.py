"""Step responses of a model, and the gain, dead time and time constant that describe each."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tiller.core.trees import Array
from tiller.models.results import Response
from tiller.simulation.dynamics import Dynamics

LONGEST = 2000
_FLAT, _SETTLED, _SLIGHT, _RISEN = 0.05, 0.05, 0.03, 1 - np.exp(-1)


class Described(NamedTuple):
    response: Response
    """In steps and standardised units."""
    settling: int
    """The steps after which there is nothing new to see."""
    size: float
    """Its largest change up to then."""
    doubt: float
    """The half-width of the gain's interval, as a share of the gain."""


def step_responses(dynamics: Dynamics, memory: Tensor, actions: int) -> Array:
    """(members, actions, readings, time): the answers to a unit step at time 0, in standardised units.

    Each member is linearised, with its mean slope over the logged `memory`. A real step would carry a plant that
    integrates far out of the range in which the networks know anything.
    """
    structure, members = dynamics.structure, dynamics.structure.members
    with torch.enable_grad():
        asked = memory.expand(members, *memory.shape).clone().requires_grad_()
        changes = dynamics(asked).change.sum((0, 1))
        rows = [torch.autograd.grad(each, asked, retain_graph=True)[0].mean(1).flatten(1) for each in changes]
    slopes, transition = torch.stack(rows, -1).double().numpy(), dynamics.transition.double().numpy()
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
    mean, window = curves.mean(0), min(max(60, 4 * history), LONGEST)
    flat = _flat_from(mean, history)
    end = window if flat is None else 2 * flat
    gains, peak = curves[:, end], float(np.abs(mean[: end + 1]).max())
    if peak < _SLIGHT:
        return _described(Response(kind="no effect"), gains, window, peak)
    if flat is None or _margin(gains) > peak / 2:
        slopes = (curves[:, window] - curves[:, window // 2]) / (window - window // 2)
        slope, size = slopes.mean(), float(np.abs(mean[: window + 1]).max())
        earlier = (mean[window // 2] - mean[window * 3 // 8]) / (window // 2 - window * 3 // 8)
        if slope * earlier > 0 and 0.7 < slope / earlier < 1.4 and _margin(slopes) < abs(slope):
            rise = mean[: window // 2 + 1] * np.sign(slope)
            response = Response(kind="integrates", dead_time=_dead_time(rise), inverse=_is_inverse(rise, curves))
            return _described(response, slopes, window, size)
        if flat is None:
            return Described(Response(kind="does not settle"), window, size, _margin(curves[:, window]) / size)

    gain = gains.mean()
    settling = int(np.flatnonzero(np.abs(mean[: end + 1] - gain) > _SETTLED * peak).max(initial=0)) + 1
    lasts = abs(gain) > peak / 5  # Otherwise it is a passing change, as of a speed.
    aim = gain if lasts else mean[np.abs(mean[: end + 1]).argmax()]
    rise = mean / aim
    risen = int(np.argmax(rise >= _RISEN))
    dead_time = _dead_time(rise[: risen + 1])
    crossing = float(np.interp(_RISEN, rise[risen - 1 : risen + 1], [risen - 1, risen]))
    response = Response(
        kind="settles",
        dead_time=dead_time,
        time_constant=max(crossing - dead_time, 0.0) if lasts else None,
        inverse=_is_inverse(rise[: risen + 1], curves),
    )
    found = _described(response, gains, settling, peak)
    return found if lasts else found._replace(doubt=_margin(gains) / peak)


def in_units(response: Response, gain: float, seconds: float) -> Response:
    """With gains multiplied by `gain`, and each step `seconds` long."""
    factors = dict.fromkeys(("gain", "gain_low", "gain_high"), gain / (seconds if response.kind == "integrates" else 1))
    factors |= dict.fromkeys(("dead_time", "time_constant"), seconds)
    known = {name: value * factor for name, factor in factors.items() if (value := getattr(response, name)) is not None}
    return dataclasses.replace(response, **known)


def _described(response: Response, gains: Array, settling: int, size: float) -> Described:
    gain, margin = float(gains.mean()), _margin(gains)
    response = dataclasses.replace(response, gain=gain, gain_low=gain - margin, gain_high=gain + margin)
    return Described(response, settling, size, margin / (abs(gain) or 1e-12))


def _margin(members: Array) -> float:
    """Half a 90% interval. Members differ as fits to other logs would, so averaging them does not shrink it."""
    from scipy.special import stdtrit

    return float(stdtrit(len(members) - 1, 0.95) * members.std(ddof=1) * np.sqrt(1 + 1 / len(members)))


def _flat_from(response: Array, history: int) -> int | None:
    """The first time from which it hardly moves for as long again. A little drift after that is the fit's noise."""
    for time in np.unique(np.geomspace(history + 4, LONGEST // 2, 100).astype(int)):
        slack = _FLAT * np.abs(response[: 2 * time + 1]).max()
        if np.ptp(response[time : 2 * time + 1]) <= slack < 1e6 and np.ptp(response[time : 4 * time]) <= 2 * slack:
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
    wanted, lags = rise[:: max(last // 100, 1)], np.geomspace(0.1, 20 * last, 24)
    shapes = 1 - np.array(
        [
            (slow * np.exp(-since / slow) - fast * np.exp(-since / fast)) / (slow - fast)
            for fast, slow in itertools.combinations(lags, 2)
        ]
    )
    explained = (shapes @ wanted).clip(0) ** 2 / np.square(shapes).sum(-1).clip(1e-30)
    # Among delays that fit equally well, as they do when a response is done in one step, the shortest counts.
    return float(delays[np.argmax(explained.max(0) >= explained.max() * (1 - 1e-9))])
