"""CSV and TSV tables with one row per step."""

import csv
import dataclasses
import itertools
import re
import tempfile
import textwrap
from pathlib import Path

import duckdb
import numpy as np

from tiller.core.errors import TillerError
from tiller.data.columns import Columns, assign_columns, is_done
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
    except UnicodeDecodeError:
        raise TillerError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (duckdb.Error, csv.Error) as error:
        cause = " ".join(str(error).split("Possible", 1)[0].removeprefix("Invalid Input Error:").split())
        raise TillerError(f"{path} cannot be read as a table: {textwrap.shorten(cause, 300)}") from None


class _Table:
    """The cells of a file as text, turned into numbers a column at a time so that a bad one can be named."""

    def __init__(self, database: duckdb.DuckDBPyConnection, path: Path) -> None:
        self.database, self.path = database, path
        self.marks: dict[str, str] = {}
        with path.open(encoding="utf-8-sig") as file:
            lines = list(itertools.islice(file, 50))
        # The header is the first line with the most names, which passes over a title. DuckDB's own guess is not used:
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
        # DuckDB refuses mixed line ends and lines of spaces, so it reads a copy, which keeps the line numbers.
        with tempfile.TemporaryDirectory() as folder, path.open(encoding="utf-8-sig") as file:
            copy = Path(folder, "table.csv")
            with copy.open("w", encoding="utf-8") as plain:
                plain.writelines("\n" if at < skip or line.isspace() else line for at, line in enumerate(file))
            database.execute(
                "CREATE TABLE cells AS SELECT * FROM read_csv(?, auto_detect=false, header=true, skip=?, delim=?,"
                f" columns=?, quote='\"', escape='\"') WHERE trim(concat({', '.join(cells)})) <> ''",
                [str(copy), skip, self.separator, cells],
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
        values = np.stack([self.read(name, self._number, "a finite number") for name in names], 1)
        if self.separator == ";":
            self._require_one_decimal_mark(names)
        return values

    def _require_one_decimal_mark(self, names: list[str]) -> None:
        for name, mark in itertools.product(names, ",."):
            cell = f"c{self.header.index(name)}"
            query = f"SELECT {cell}, rowid FROM cells WHERE contains({cell}, ?) LIMIT 1"
            if mark not in self.marks and (found := self.database.execute(query, [mark]).fetchone()):
                self.marks[mark] = f"'{found[0]}' (column '{name}', data row {found[1] + 1})"
        if len(self.marks) > 1:
            raise TillerError(
                f"{self.path} holds both {' and '.join(self.marks.values())}, so one mark may group thousands."
                " Save it with one decimal mark and no grouping."
            )

    def flags(self, name: str) -> Array:
        conversion = f"coalesce(TRY_CAST({{0}} AS BOOLEAN), CASE {self._number} WHEN 0 THEN false WHEN 1 THEN true END)"
        return self.read(name, conversion, "a flag (0 or 1, true or false, yes or no)")

    def times(self, name: str) -> Array:
        # Without the test for a whole year, 14/01/24 would be read as a day in the year 14.
        date = r"CASE WHEN regexp_matches({0}, '^\d\d\d\d\D') THEN epoch(TRY_CAST({0} AS TIMESTAMPTZ)) END"
        self.database.execute("SET TimeZone = 'UTC'")
        return self.read(name, f"coalesce({self._number}, {date})", "a number or an ISO date (2024-01-31 09:30)")

    @property
    def _number(self) -> str:
        # Beside semicolons a comma is a decimal mark. Elsewhere it could group thousands, and is refused.
        number = "TRY_CAST(replace({0}, ',', '.') AS DOUBLE)" if self.separator == ";" else "TRY_CAST({0} AS DOUBLE)"
        return f"(CASE WHEN isfinite({number}) THEN {number} END)"


def _is_name(cell: str) -> bool:
    return any(map(str.isalpha, cell)) and not re.fullmatch(r"[-+\d.,\s]+[eE][-+\d\s]+", cell)


def _episodes(table: _Table, columns: Columns) -> Dataset:
    source = str(table.path)
    parts = assign_columns(table.header, columns, source)
    if not parts.keys() & {"episode", "terminated", "truncated"}:
        raise TillerError(
            f"{source} does not show where episodes end. Name an id with --columns.episode, or a flag with"
            " --columns.terminated or --columns.truncated."
        )
    rewards = table.numbers(parts["reward"])
    if not len(rewards):
        raise TillerError(f"{source} has a header but no rows.")
    terminated, truncated = (
        table.flags(parts[part][0]) if part in parts else np.zeros(len(rewards), dtype=bool)
        for part in ("terminated", "truncated")
    )
    used = {name for names in parts.values() for name in names}
    unused = [name for name in table.header if name and name not in used]
    warnings = [f"These columns are not used: {', '.join(unused)}."] if unused else []
    if "terminated" in parts and is_done(done := parts["terminated"][0]):
        if "truncated" not in parts:
            warnings.append(
                f"'{done}' is taken to mean that the task ended. If it marks a time limit, name it with"
                " --columns.truncated."
            )
        elif both := int((terminated & truncated).sum()):
            warnings.append(
                f"{both:,} episodes end with both '{done}' and '{parts['truncated'][0]}', and are taken as truncated."
            )
            terminated = terminated & ~truncated

    order = np.arange(len(rewards))
    if "episode" in parts:
        order, last = _group_rows(table, parts["episode"][0], parts.get("time"), warnings)
        if (early := (terminated | truncated)[order] & ~last).any():
            warnings.append(
                f"At {early.sum():,} rows, first data row {order[early.argmax()] + 1}, an end flag is set but the"
                " episode's id goes on. Episodes are split there."
            )
        truncated[order[last]] = True

    actions = table.numbers(parts["action"])
    whole = actions.shape[1] == 1 and ((actions % 1 == 0) & (abs(actions) < 2**53)).all()
    data = from_steps(
        table.numbers(parts["observation"])[order],
        (actions.astype(np.int64) if whole else actions)[order],
        rewards[order],
        terminated[order],
        truncated[order],
        next_observations=table.numbers(parts["next_observation"])[order] if "next_observation" in parts else None,
        source=source,
        source_rows=order + 1,
        warnings=warnings,
    )
    given = {name: value for name, value in dataclasses.asdict(columns).items() if value}
    return dataclasses.replace(
        data,
        columns=given | {part: parts[part] for part in ("observation", "action")},
        parts={part: tuple(names) for part, names in parts.items()},
    )


def _group_rows(table: _Table, id_name: str, time_names: list[str] | None, warnings: list[str]) -> tuple[Array, Array]:
    """The order that puts each episode's rows together and in time, and which of the ordered rows end an episode."""
    ids = table.read(id_name, "nullif({0}, '')", "an id")
    _, first_rows, which = np.unique(ids, return_index=True, return_inverse=True)
    episode = first_rows[which]
    times = table.times(time_names[0]) if time_names else np.arange(len(ids))
    order = np.lexsort((times, episode))
    last = np.diff(episode[order], append=-1) != 0
    steps = np.diff(order)
    if not time_names:
        if (apart := (steps != 1) & ~last[:-1]).any():
            row = order[apart.argmax() + 1]
            warnings.append(
                f"The id '{ids[row]}' comes back in data row {row + 1}. Rows with one id are joined, in file order."
            )
    elif (moved := (steps < 0) & ~last[:-1]).any():
        # A coarse clock may repeat itself, but then only the file's order can tell which row came first.
        tied = (np.diff(times[order]) == 0) & ~last[:-1] & np.isin(episode[order[:-1]], episode[order[:-1][moved]])
        if tied.any():
            one, other = order[tied.argmax() :][:2]
            raise TillerError(
                f"{table.path}: data rows {one + 1} and {other + 1} share the id '{ids[one]}' and their"
                f" '{time_names[0]}', and that episode's rows are out of order. Give each episode an id of its own."
            )
        warnings.append(f"The rows of some episodes were out of order, and are sorted by '{time_names[0]}'.")
    return order, last
