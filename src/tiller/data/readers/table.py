"""CSV and TSV tables with one row per step."""

import csv
import itertools
from pathlib import Path

import duckdb
import numpy as np

from tiller.core.errors import TillerError
from tiller.data.columns import Columns, assign_columns
from tiller.data.dataset import Array, Dataset
from tiller.data.steps import from_steps

_OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}


def read_table(path: Path, columns: Columns) -> Dataset:
    try:
        with duckdb.connect(config=_OFFLINE) as database:
            return _episodes(_Table(database, path), columns)
    except (duckdb.Error, UnicodeDecodeError, csv.Error) as error:
        cause = " ".join(str(error).split("Possible", 1)[0].split())
        raise TillerError(f"{path} cannot be read as a UTF-8 table: {cause}") from None


class _Table:
    """The cells of a file as text, turned into numbers a column at a time so that a bad one can be named."""

    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path) -> None:
        self.database, self.path = database, path
        with path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(itertools.islice(file, 50))
        # The header is the first line with the most cells, which passes over a title. DuckDB's own guess is not used:
        # one ragged row can make it skip every row above.
        heads = [
            (at, mark, next(csv.reader([line], delimiter=mark), []))
            for mark in ";\t|,"
            for at, line in enumerate(lines)
        ]
        if not heads:
            raise TillerError(f"{path} is empty.")
        skip, self.separator, header = max(heads, key=lambda head: sum(map(_is_name, head[2])))
        self.header = [name.strip() for name in header]
        folded = [name.lower() for name in self.header if name]
        if twice := [name for name in folded if folded.count(name) > 1]:
            raise TillerError(f"{path} has two columns named '{twice[0]}'.")
        cells = {f"c{i}": "VARCHAR" for i in range(len(header))}
        database.execute(
            "CREATE TABLE cells AS SELECT * FROM read_csv(?, auto_detect=false, header=true, skip=?, delim=?,"
            f" columns=?, quote='\"', escape='\"') WHERE trim(concat({', '.join(cells)})) <> ''",
            ["".join(f"[{c}]" if c in "*?[" else c for c in str(path.resolve())), skip, self.separator, cells],
        )

    def read(self, name: str, conversion: str, expected: str) -> Array:
        cell = f"trim(c{self.header.index(name)})"
        values = self.database.execute(f"SELECT {conversion.format(cell)} AS v FROM cells").fetchnumpy()["v"]
        if (wrong := np.ma.getmaskarray(values)).any():
            row = int(wrong.argmax())
            text = self.database.execute(f"SELECT {cell} FROM cells WHERE rowid = ?", [row]).fetchall()[0][0]
            held = f"holds '{text}'" if text else "is empty"
            raise TillerError(f"{self.path}: column '{name}' {held} in data row {row + 1}, where {expected} is needed.")
        return np.asarray(values)

    def numbers(self, names: list[str]) -> Array:
        return np.stack([self.read(name, self._number, "a finite number") for name in names], 1)

    def flags(self, name: str) -> Array:
        conversion = f"coalesce(TRY_CAST({{0}} AS BOOLEAN), CASE {self._number} WHEN 0 THEN false WHEN 1 THEN true END)"
        return self.read(name, conversion, "a flag (0 or 1, true or false, yes or no)")

    def times(self, name: str) -> Array:
        return self.read(
            name, f"coalesce({self._number}, epoch(TRY_CAST({{0}} AS TIMESTAMP)))", "a number or an ISO date"
        )

    @property
    def _number(self) -> str:
        # Beside semicolons a comma is a decimal mark. Elsewhere it could group thousands, and is refused.
        number = "TRY_CAST(replace({0}, ',', '.') AS DOUBLE)" if self.separator == ";" else "TRY_CAST({0} AS DOUBLE)"
        return f"(CASE WHEN isfinite({number}) THEN {number} END)"


def _is_name(cell: str) -> bool:
    return any(character.isalpha() for character in cell)


def _episodes(table: _Table, columns: Columns) -> Dataset:
    source = str(table.path)
    parts = assign_columns(table.header, columns, source)
    if not (parts["episode"] or parts["terminated"] or parts["truncated"]):
        raise TillerError(
            f"{source} does not show where episodes end. Name an id with --columns.episode, or a flag with"
            " --columns.terminated or --columns.truncated."
        )
    rewards = table.numbers(parts["reward"])
    if not len(rewards):
        raise TillerError(f"{source} has a header but no rows.")
    terminated, truncated = (
        table.flags(parts[part][0]) if parts[part] else np.zeros(len(rewards), dtype=bool)
        for part in ("terminated", "truncated")
    )
    order = np.arange(len(rewards))
    if parts["episode"]:
        ids = table.read(parts["episode"][0], "nullif({0}, '')", "an id")
        _, first_rows, which = np.unique(ids, return_index=True, return_inverse=True)
        episode = first_rows[which]
        order = np.lexsort((table.times(parts["time"][0]) if parts["time"] else order, episode))
        truncated[order[np.diff(episode[order], append=-1) != 0]] = True
    else:
        parts["time"] = []

    used = {name for names in parts.values() for name in names}
    unused = [name for name in table.header if name and name not in used]
    warnings = [f"These columns are not used: {', '.join(unused)}."] if unused else []
    if parts["terminated"] and parts["terminated"][0].lower().startswith("done") and not parts["truncated"]:
        warnings.append(
            f"'{parts['terminated'][0]}' is taken to mean that the task ended. If it marks a time limit, name it with"
            " --columns.truncated."
        )
    actions = table.numbers(parts["action"])
    whole = actions.shape[1] == 1 and (actions % 1 == 0).all()
    return from_steps(
        table.numbers(parts["observation"])[order],
        (actions.astype(np.int64) if whole else actions)[order],
        rewards[order],
        terminated[order],
        truncated[order],
        next_observations=table.numbers(parts["next_observation"])[order] if parts["next_observation"] else None,
        source=source,
        warnings=warnings,
    )
