"""A user's text as names and comments in source code, where it can never be anything else."""

import re
import unicodedata
from collections.abc import Iterable

_LONGEST = 32


def identifiers(texts: Iterable[str]) -> list[str]:
    """Letters, digits and single underscores, distinct in any letter case. After a prefix, each is a valid name."""
    names, taken = [], set[str]()
    for text in texts:
        letters = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
        name = stem = "_".join(re.findall("[A-Za-z0-9]+", letters))[:_LONGEST].rstrip("_") or "tag"
        number = 1
        while name.lower() in taken:
            name = f"{stem}_{(number := number + 1)}"
        names.append(name)
        taken.add(name.lower())
    return names


def comment_text(text: str) -> str:
    """One line, with the code of any character that could end a comment, or begin a pragma, a string or a trigraph."""
    return "".join(each if each.isprintable() and each not in "*?\\{}'\"" else f"<{ord(each):02X}>" for each in text)
