"""A column of episode ids."""

import re
import unicodedata
from collections.abc import Callable

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.trees import Array
from tiller.data.io.table.parse_values import Cells

MISSING = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|<na>|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
"""How NumPy, R, pandas, databases and spreadsheets spell a value that is not there."""
_WHOLE = re.compile(r"([-+]?\d+)([.,]0+)?")


class Ids:
    """Numbers the ids in the order of their first appearance."""

    def __init__(self) -> None:
        self._numbers = dict[tuple[int, str], int]()

    def add(self, cells: Cells, file: int) -> Array:
        """Ids that differ in `file` are different episodes."""
        text = cells.text()
        cells.require(text.is_valid().to_numpy(zero_copy_only=False), "an id")
        coded, numbers = text.dictionary_encode(), []
        for code, spelled in enumerate(coded.dictionary.to_pylist()):
            if MISSING.fullmatch(name := unicodedata.normalize("NFKC", spelled)):
                cells.refuse(coded.indices.index(code).as_py(), "an id")
            name = whole[1] if (whole := _WHOLE.fullmatch(name)) else name  # One export's 7 is another's 7.0.
            numbers.append(self._numbers.setdefault((file, name), len(self._numbers)))
        return np.array(numbers, np.int32)[coded.indices.to_numpy()]

    def name(self, number: int) -> str:
        return list(self._numbers)[number][1]

    def require_no_stray(self, numbers: Array, column: str, source: str, locate: Callable[[int], str]) -> None:
        """Among numbered episodes, a word on a single row is a slip or a row of totals."""
        worded = np.array([not _WHOLE.fullmatch(name) for _, name in self._numbers])
        if not worded.any():
            return
        rows = np.bincount(numbers, minlength=len(worded))
        if (stray := worded & (rows == 1)).any() and rows[worded].sum() < rows[~worded].sum():
            raise TillerError(
                f"{source}: column '{column}' holds '{self.name(int(stray.argmax()))[:60]}' in"
                f" {locate(int(stray[numbers].argmax()))} alone, among ids that are numbers. Mend or remove that row."
            )
