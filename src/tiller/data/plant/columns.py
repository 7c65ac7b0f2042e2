"""Matching a task's columns to those of a table."""

import itertools
import re
from collections.abc import Iterable

from tiller.core.errors import TillerError, require_known
from tiller.data.io.table.column_roles import bare_name
from tiller.tasks.expressions import fold
from tiller.tasks.observations import split_element


class ColumnIndex:
    """Finds a name exactly, then in any letter case, then without a unit in brackets."""

    def __init__(self, names: Iterable[str], source: str) -> None:
        self._names, self._source = dict.fromkeys(names), source
        self._folded, self._bare = dict[str, list[str]](), dict[str, list[str]]()
        for name in self._names:
            self._folded.setdefault(fold(name), []).append(name)
            self._bare.setdefault(bare_name(name), []).append(name)

    def find(self, column: str) -> tuple[str, int | None] | None:
        """The name in the table, and the element of it that "obs[3]" asks for. That may also be a column obs_3."""
        array, index = split_element(column)
        if index is None:
            found = self._only(column)
        elif not (found := self._only(column, loosely=False)):
            if whole := self._only(array):
                return None if split_element(whole)[1] is not None else (whole, index)
            found = self._only(f"{array}_{index}") or self._only(f"{array}{index}")
        return (found, None) if found else None

    def require(self, column: str, what: str = "a column") -> tuple[str, int | None]:
        if (found := self.find(column)) is None:
            require_known(column, itertools.islice(self._names, 2000), f"{what} of {self._source}")
        assert found is not None
        return found

    def _only(self, column: str, loosely: bool = True) -> str | None:
        if column in self._names:
            return column
        found = self._folded.get(fold(column), [])
        # A unit that the task names is never passed over, or degrees C could stand for degrees F.
        if not found and loosely and not re.search(r"[])]$", column):
            found = self._bare.get(bare_name(column), [])
        if len(found) > 1:
            raise TillerError(f"In {self._source}, '{column}' could be '{found[0]}' or '{found[1]}'. Name it exactly.")
        return found[0] if found else None


def unit_in_name(column: str) -> str | None:
    found = re.search(r"(?<=.)[\[(]([^][()]*[^][()\d][^][()]*)[\])]$", column)
    return found[1].strip() if found else None
