"""Reading the TOML files that users write."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from tiller.core.errors import TillerError
from tiller.core.text import text_encoding

_LARGEST_FILE = 10_000_000


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise TillerError(f"{path} is over {_LARGEST_FILE // 10**6} MB, too large for a config.")
        text = path.read_text(text_encoding(path, str(path))).removeprefix("\ufeff")
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise TillerError(f"Cannot read {path} as TOML: {error}{_culprit(text, str(error))}") from None
    except (OSError, UnicodeError, RecursionError) as error:
        raise TillerError(f"Cannot read {path} as TOML: {error}") from None


def _culprit(text: str, error: str) -> str:
    """The line at fault, and any character there that only looks like a space or a quote."""
    if not (place := re.search(r"at line (\d+), column (\d+)", error)):
        return ""
    line = text.split("\n")[int(place[1]) - 1]
    character = line[int(place[2]) - 1 :][:1]
    odd = "" if character.isascii() else f", with a {unicodedata.name(character, 'stray character').lower()} there"
    return f". That line is {line[:80]!r}{odd}."
