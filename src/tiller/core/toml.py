"""Reading the TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from tiller.core.errors import TillerError
from tiller.core.text import text_encoding

_LARGEST_FILE = 10_000_000


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise TillerError(f"{path} is over {_LARGEST_FILE // 10**6} MB, too large for a config.")
        return tomllib.loads(path.read_text(text_encoding(path, str(path))).removeprefix("\ufeff"))
    except (OSError, UnicodeError, RecursionError, tomllib.TOMLDecodeError) as error:
        raise TillerError(f"Cannot read {path} as TOML: {error}") from None
