"""Output that appears whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tiller.core.errors import TillerError


def require_free(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise TillerError(f"{path} is already in use, and nothing is overwritten. Choose another --to.")


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden folder on the disk that `path` will be on."""
    path = path.resolve()
    nearest = next(folder for folder in path.parents if folder.exists())
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", nearest, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


@contextlib.contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """A place to write a file or a folder, which is synced and moved to `path` if all goes well."""
    require_free(path)
    with scratch_beside(target := path.resolve()) as scratch:
        yield (partial := scratch / "output")
        for written in filter(Path.is_file, scratch.rglob("*")):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        require_free(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            target.rmdir()
        partial.rename(target)
