"""The text of a drafted task file."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tomli_w

from tiller.core.trees import Array
from tiller.data.drafting.roles import Entry
from tiller.data.drafting.survey import Survey
from tiller.data.io.table.column_roles import is_usual
from tiller.data.plant.quality import plausible_range

GUESS = "GUESS"
_MAX_MOVE, _COST_OF_FULL_TRAVEL = 0.05, 2
_ROLES = {
    "measurements": "What the actions affect. Add low and high, and a reading outside them counts as bad.",
    "setpoints": "What a measurement should follow.",
    "disturbances": "What is measured, and is not affected by the actions.",
    "actions": "What the policy sets: always from low to high, and by at most max_move in a step.",
    "signals": "Columns that only expressions use.",
}


class TaskFile:
    def __init__(self, log: Survey, entries: list[Entry]) -> None:
        self._log, self._entries = log, entries

    def text(self, source: str, options: dict[str, str]) -> str:
        log = self._log
        lines = [
            _comment(f"A task drafted from {source}."),
            f"# Check each line marked {GUESS}, above all the bounds.",
            "",
        ]
        if log.time:
            lines.append(f"time = {_toml(log.time[0] if len(log.time) == 1 else log.time)}")
            lines += [f"{key} = {_toml(value)}" for key, value in options.items()]
            lines.append(f"period = {log.period:g}  # Seconds: the log's usual spacing. A longer one resamples it.")
        else:
            lines.append("# No column of times is named, so the rows are taken in the log's own order and episodes.")
        lines += [*self._keep(), *self._reward(), *self._baseline()]
        example = next(entry for entry in self._entries if entry.role == "measurements")
        lines.append(f'# limits = ["{example.name} <= {_rounded(np.quantile(self._good(example), 0.999)):g}"]')
        lines.append("# history = 10  # The steps that the policy sees. Left out, it is chosen from the dead time.")
        if log.long:
            lines += ["", "[long]", *(f"{key} = {_toml(column)}" for key, column in log.long.items())]
        for role, meaning in _ROLES.items():
            if entries := [entry for entry in self._entries if entry.role == role]:
                lines += ["", f"# {meaning}", f"[{role}]", *(line for each in entries for line in self._entry(each))]
        used = {entry.column for entry in self._entries}
        if unused := [name for name in (*log.numbers, *log.others) if name not in used]:
            lines += ["", _comment(f"These columns have no role: {', '.join(unused)}.")]
        return "\n".join(lines) + "\n"

    def _logged(self, entry: Entry) -> Array:
        values = self._log.numbers[entry.column or ""]
        return values[np.isfinite(values)]

    def _good(self, entry: Entry) -> Array:
        low, high = plausible_range(values := self._logged(entry))
        return values[(values >= low) & (values <= high)]

    def _bounds(self, entry: Entry) -> tuple[float, float]:
        values, unit = self._good(entry), self._log.units.get(entry.column or "", "%")
        if unit == "%" and values.min() >= -7 and 1.1 < values.max() <= 107:
            return 0, 100
        return _outwards(values.min(), values.max())

    def _entry(self, entry: Entry) -> Iterator[str]:
        values: dict[str, Any] = {"column": entry.column, "of": entry.of and entry.of.name}
        values["unit"] = self._log.units.get(entry.column or "")
        guesses = [entry.guess] if entry.guess else []
        if entry.role == "actions":
            low, high = self._bounds(entry)
            values |= {"low": low, "high": high, "max_move": _rounded(_MAX_MOVE * (high - low))}
            logged = self._good(entry)
            guesses.append(f"confirm low, high and max_move. The log runs from {logged.min():g} to {logged.max():g}")
        elif entry.column is None and entry.of:
            values["low"], values["high"] = _outwards(*np.quantile(self._good(entry.of), [0.25, 0.75]))
        elif entry.column in self._log.numbers and len(good := self._good(entry)) < len(self._logged(entry)):
            values["low"], values["high"] = _outwards(good.min() - np.ptp(good), good.max() + np.ptp(good))
            guesses.append("a few values lie far from the rest, so this range marks them as bad")
        yield from (_comment(f"{GUESS}: {entry.name}: {guess}.") for guess in guesses)
        held = {key: value for key, value in values.items() if value is not None}
        table = ", ".join(f"{key} = {_toml(value)}" for key, value in held.items())
        yield f"{entry.name} = " + (_toml(entry.column) if held.keys() == {"column"} else f"{{ {table} }}")

    def _keep(self) -> Iterator[str]:
        """A shutdown shows as a reading that falls to nothing, far below where it runs."""
        for entry in (entry for entry in self._entries if entry.role in ("measurements", "disturbances")):
            usual = np.median(values := self._good(entry))
            stopped, between = np.abs(values) < 0.05 * usual, (values >= 0.05 * usual) & (values < 0.5 * usual)
            if usual > 0 and stopped.mean() > 0.001 and between.sum() < 0.1 * stopped.sum():
                yield f"# {GUESS}: keep: {entry.name} is near 0 in {stopped.mean():.1%} of the rows, as in a shutdown."
                yield f'keep = "{entry.name} > {_rounded(usual / 2):g}"'
                return
        yield '# keep = "flow > 5"  # Other rows, such as shutdowns, are cut out.'

    def _reward(self) -> Iterator[str]:
        """Each error counts against its own usual size, so that no loop outweighs another through its unit."""
        if any(is_usual("reward", name) for name in self._log.numbers):
            yield "# With no `reward` here, the log's own reward column is used."
            return
        terms, numbers = [], self._log.numbers
        for entry in (entry for entry in self._entries if entry.of):
            assert entry.of is not None
            target = numbers[entry.column] if entry.column else np.median(self._good(entry.of))
            usual = np.nanquantile(np.abs(target - numbers[entry.of.column or ""]), 0.7)
            terms.append(f"abs({entry.name} - next({entry.of.name})) / {_rounded(usual) if usual > 0 else 1:g}")
        for entry in (entry for entry in self._entries if entry.role == "actions"):
            weight = _rounded(_COST_OF_FULL_TRAVEL / np.ptp(self._bounds(entry)))
            terms.append(f"{weight:g} * abs({entry.name} - prev({entry.name}))")
        yield f"# {GUESS}: reward: follow each setpoint, and pay a little for each move. Add what else costs you."
        yield (
            f'reward = "-{" - ".join(terms)}"' if len(terms) < 3 else 'reward = """\n- ' + "\n- ".join(terms) + '\n"""'
        )

    def _baseline(self) -> Iterator[str]:
        tests = [
            f'{entry.name} == "{word.upper()}"'
            for entry in self._entries
            for word in [word for word in self._log.words.get(entry.column or "", ()) if word in ("auto", "aut")][:1]
        ]
        if tests:
            yield f"# {GUESS}: baseline: the rows to beat are those under automatic control."
            yield f"baseline = '{' and '.join(tests)}'"


def _toml(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").strip() if isinstance(value, str) else f"{value:.10g}"


def _comment(text: str) -> str:
    return "# " + "".join(letter if letter.isprintable() else " " for letter in text)


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")


def _outwards(low: float, high: float) -> tuple[float, float]:
    """Round numbers that cover the range."""
    unit = 10 ** math.floor(math.log10((high - low) or abs(high) or 1) - 0.3)
    return unit * math.floor(low / unit), unit * max(math.ceil(high / unit), math.floor(low / unit) + 1)
