"""How a file writes its numbers: which mark is the decimal mark, and whether digits are grouped."""

from collections.abc import Callable
from typing import Any

import pyarrow.compute as pc

from tiller.core.errors import TillerError
from tiller.data.io.episodes import ReadContext
from tiller.data.io.table.chunk import Chunk

MARKS = {"point": ".", "comma": ","}
_OTHER = {".": ",", ",": "."}
_CHOOSE = "--columns.decimal point or comma"
_GAP = r"[ '\x{a0}\x{2009}\x{202f}\x{2019}]"
_FULL_WIDTH = r"^[\x{ff0b}-\x{ff19}\d.,+-]+$"


class DecimalMarks:
    """The marks that one file's numbers have shown. Either may be the decimal mark, and either may group thousands."""

    def __init__(self, first: Chunk, context: ReadContext) -> None:
        self._file, self._notes = first.file, context.notes
        self._usual, self._is_habit = first.decimal_mark or ".", first.decimal_mark is not None
        self._is_declared = context.columns.decimal is not None
        self._grouping = _OTHER[MARKS[context.columns.decimal]] if context.columns.decimal else ""
        self._examples = dict[str, str]()
        """For each mark that stood for the decimal mark, a cell that has it."""
        self._is_proven = self._is_declared
        """Whether a cell such as 0.5 has shown that its mark cannot group thousands."""
        self._is_mixed = False
        """Whether a column holds both 998 and 1.005."""

    def read(self, text: Any, describe: Callable[[int], str]) -> Any:
        """`text` with points for decimal marks, and with no grouping."""
        content = text.buffers()[2].to_pybytes() if text.buffers()[2] else b""
        marks = [mark for mark in ",." if mark.encode() in content]
        for mark in marks:
            if not self._grouping and not (self._is_proven and mark in self._examples):
                self._find_grouping(text, mark, describe)
        if self._grouping in marks:
            grouped = pc.match_substring_regex(text, rf"^{_groups(self._grouping)}+([{_OTHER[self._grouping]}]\d*)?$")
            text = pc.if_else(grouped, pc.replace_substring(text, self._grouping, ""), text)
        for mark in marks:
            if not (self._is_proven and mark in self._examples):
                self._find_decimals(text, mark, describe)
        if self._is_declared and self._grouping in self._examples:
            raise TillerError(f"{self._file} holds {self._examples[self._grouping]}, against --columns.decimal.")
        if len(self._examples) > 1:
            raise TillerError(
                f"{self._file} holds both {' and '.join(self._examples.values())}. If one mark groups thousands, name"
                f" the other with {_CHOOSE}. Otherwise, save the file with one decimal mark."
            )
        return pc.replace_substring(text, ",", ".") if "," in marks else text

    def require_certain(self) -> None:
        """Once the file has been read."""
        if self._is_proven or not self._examples:
            return
        ((mark, example),) = self._examples.items()
        doubt = (
            f"{self._file} holds {example}, and no cell shows whether '{mark}' is a decimal mark or groups thousands."
        )
        if mark != self._usual or (self._is_habit and self._is_mixed):
            raise TillerError(f"{doubt} Say which is the decimal mark, with {_CHOOSE}.")
        if self._is_habit:
            self._notes.append(f"{doubt} It is taken as the decimal mark. To be sure, use {_CHOOSE}.")

    def _find_grouping(self, text: Any, mark: str, describe: Callable[[int], str]) -> None:
        """1,234.5 and 1,234,567 can be read in one way only."""
        sure = pc.match_substring_regex(text, rf"^{_groups(mark)}+([{_OTHER[mark]}]\d+|[{mark}]\d{{3}})$")
        if sure.true_count:
            self._grouping, self._is_proven = mark, True
            self._examples.setdefault(_OTHER[mark], describe(pc.index(sure, True).as_py()))

    def _find_decimals(self, text: Any, mark: str, describe: Callable[[int], str]) -> None:
        marked = pc.match_substring_regex(text, rf"^[-+]?\d*[{mark}]\d*([eE][-+]?\d+)?$")
        if not marked.true_count:
            return
        self._examples.setdefault(mark, describe(pc.index(marked, True).as_py()))
        if pc.match_substring_regex(text, rf"^{_groups(mark)}$").true_count < marked.true_count:
            self._is_proven = True
        elif pc.match_substring_regex(text, r"^[-+]?\d{1,3}$").true_count:
            self._is_mixed = True


def respelled(text: Any) -> Any:
    """Numbers as typists and accountants write them, such as (2.5), 2.5- and 1 250, as a program would."""
    text = pc.replace_substring(text, "\N{MINUS SIGN}", "-")
    text = pc.if_else(pc.match_substring_regex(text, _FULL_WIDTH), pc.utf8_normalize(text, "NFKC"), text)
    for negative in (r"^\((\d[\d,]*\.\d+|\d+)\)$", r"^(\d[^-]*)-$"):  # (3,4) may be a pair.
        text = pc.replace_substring_regex(text, negative, r"-\1")
    spaced = pc.match_substring_regex(text, rf"^[-+]?[1-9]\d{{0,2}}({_GAP}\d{{3}})+([.,]\d*)?$")
    return pc.if_else(spaced, pc.replace_substring_regex(text, _GAP, ""), text)


def _groups(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})"
