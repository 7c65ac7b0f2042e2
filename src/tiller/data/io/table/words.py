"""Observations that are words, such as AUTO and MAN. Each word becomes a reading of 0 or 1, named "mode = auto"."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from tiller.core.trees import Array
from tiller.data.io.formats.rllib import is_packed
from tiller.data.io.table.episode_ids import MISSING
from tiller.data.io.table.parse_values import FLAG_WORDS, Cells
from tiller.tasks.expressions import fold

MOST_WORDS = 64
FAULT = re.compile(
    r"bad\b.*|i/o timeout|no data|(comm|calc) fail(ed)?|scan off|intf shut|pt created|configure|error|[-?*]+"
)
"""What historians write where a reading failed."""


def holds_words(cells: Cells) -> bool:
    """Whether no cell is a number, and the column is not simply one of flags."""
    if not cells.is_text or not _is_word(first := cells.array[0].as_py() or "") or is_packed(first):
        return False
    found = [fold(cell) for cell in cells.text().drop_null().unique()[: 4 * MOST_WORDS].to_pylist()]
    return all(map(_is_word, found)) and not {"yes", "true"} & set(found) and not set(found) <= set(FLAG_WORDS)


def word_numbers(cells: Cells, numbers: dict[str, int]) -> Array:
    """`numbers` gains any word that is new."""
    text = cells.text()
    cells.require(text.is_valid().to_numpy(zero_copy_only=False), "a word")
    coded, found = text.dictionary_encode(), []
    for code, word in enumerate(map(fold, coded.dictionary.to_pylist())):
        found.append(numbers.setdefault(word, len(numbers)))
        if not _is_word(word) or MISSING.fullmatch(word) or FAULT.fullmatch(word) or len(numbers) > MOST_WORDS:
            cells.refuse(
                coded.indices.index(code).as_py(), f"a number, or one of at most {MOST_WORDS} states in words,"
            )
    return np.array(found, np.float64)[coded.indices.to_numpy()]


def one_hot(values: Array, names: Sequence[str], words: Mapping[str, Mapping[str, int]]) -> Array:
    if not words:
        return values
    columns = [
        column[:, None] == [words[name][word] for word in sorted(words[name])] if name in words else column
        for name, column in zip(names, values.T, strict=True)
    ]
    return np.column_stack(columns).astype(np.float64)


def one_hot_names(names: Sequence[str], words: Mapping[str, Mapping[str, int]]) -> list[str]:
    expanded = ([f"{name} = {word}" for word in sorted(words[name])] if name in words else [name] for name in names)
    return [name for each in expanded for name in each]


def _is_word(cell: str) -> bool:
    return cell.strip(' "')[:1].isalpha()
