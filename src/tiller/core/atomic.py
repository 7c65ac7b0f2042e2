"""Output that appears whole or not at all, even if the process is killed or the power fails."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tiller.core.errors import TillerError


def require_new_path(path: Path, flag: str = "--to") -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise TillerError(f"{path} is already in use, and nothing is overwritten. Choose another {flag}.")


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A hidden, temporary folder on the disk that `path` will be on."""
    path = path.absolute()
    nearest = next(folder for folder in path.parents if folder.exists())
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", nearest, ignore_cleanup_errors=True) as scratch:
        yield Path(scratch)


def remove_scratch(folder: Path) -> None:
    """Delete the scratch folders that killed processes left anywhere under `folder`. The caller holds its lock."""
    for path in list(folder.rglob(".*partial")):
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def atomic_output(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """A place to write a file or a folder, which is synced and moved to `path` if the block ends without an error."""
    if not overwrite:
        require_new_path(path)
    with _naming(path), scratch_beside(target := path if overwrite else path.resolve()) as scratch:
        yield (partial := scratch / (path.stem + path.suffix.lower() or "output"))  # Some writers go by the suffix.
        for written in scratch.rglob("*"):
            _sync(written)
        if not overwrite:
            require_new_path(path)
            if target.is_dir():
                target.rmdir()
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.replace(target)
        _sync(target.parent)


def write_atomic(path: Path, content: bytes) -> None:
    with atomic_output(path, overwrite=True) as partial:
        partial.write_bytes(content)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A write that fails, as on a full disk, names no file, or a scratch one that is gone."""
    try:
        yield
    except OSError as error:
        if (
            error.errno
            and not hasattr(error, "__notes__")
            and (not error.filename or ".partial" in str(error.filename))
        ):
            error.filename = str(path)
        raise


def _sync(path: Path) -> None:
    if path.is_file() or os.name == "posix":  # Windows cannot sync a folder.
        descriptor = os.open(path, os.O_RDWR if path.is_file() else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
