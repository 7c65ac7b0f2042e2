"""A file for HDF5 to write to. The library crashes the process if it sees a write fail, as on a full disk."""

import io
from pathlib import Path
from typing import Any


class GuardedFile(io.FileIO):
    """Reports every write as done. The first failure is raised by `check`, or on closing."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._failure: OSError | None = None

    def write(self, content: Any) -> int:
        left = whole = memoryview(content).cast("B")
        try:
            while left and not self._failure:
                left = left[super().write(left) :]
        except OSError as error:
            self._failure = OSError(*error.args)  # Without its traceback, which holds on to HDF5's buffer.
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._failure = self._failure or error
            return size or 0

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.check()
