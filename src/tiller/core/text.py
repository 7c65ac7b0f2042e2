"""The encoding of a text file."""

import math
from pathlib import Path

import charset_normalizer

from tiller.core.errors import TillerError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_SAMPLE_BYTES = 2**22


def text_encoding(path: Path, name: str) -> str:
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    if len(sample) == _SAMPLE_BYTES:  # Cut beside a digit and at an even length, so that no character is split.
        sample = sample[: (sample.rfind(b"0") + 1) // 2 * 2]
    fits = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not fits:
        raise TillerError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    # The library ranks by likeness to prose, which a table of numbers has little of.
    return min((fit.encoding for fit in fits), key=_ENCODINGS.index)
