"""From a path, a folder or a pattern to the plain files that it stands for."""

import bz2
import contextlib
import glob
import gzip
import lzma
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any, TypeVar

import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.data.io import limits

_KINDS = {
    suffix: kind
    for kind, suffixes in {
        "CSV": ".csv .tsv .txt .dat",
        "workbook": ".xlsx .xlsm .xls .ods",
        "Parquet": ".parquet .pq",
        "Arrow": ".arrow .feather",
        "JSON lines": ".jsonl .ndjson .json",
        "NPZ": ".npz",
        "pickle": ".pkl .pickle",
        "HDF5": ".h5 .hdf5 .hdf",
    }.items()
    for suffix in suffixes.split()
}
# Notes and summaries end in these too, so among several files they are logs only if no other file is.
_SECOND_CHOICE = ({".xlsx", ".xlsm", ".xls", ".ods"}, {".txt", ".dat", ""})
_UNPACKERS: dict[str, Callable[[IO[bytes]], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGED = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_BLOCK_BYTES = 2**22
_AnyPath = TypeVar("_AnyPath", bound=PurePath)


@dataclass(frozen=True)
class File:
    name: str
    """What messages call it."""
    path: Path
    """Where its uncompressed bytes are."""
    kind: str


def is_pattern(path: Path) -> bool:
    return not path.exists() and any(mark in str(path) for mark in "*?[")


def find_files(path: Path, notes: list[str]) -> list[Path]:
    """The logs at `path`, in the order of their names, with numbers compared as numbers."""
    if path.is_file():
        if not _is_log(path):
            raise TillerError(f"{path} is not a kind of log that Tiller reads. Those end in {', '.join(_KINDS)}.")
        return [path]
    if path.is_dir():
        found = [each for each in path.rglob("*") if not is_hidden(each.relative_to(path))]
        _note_hidden((each.relative_to(path) for each in path.rglob("*") if each.is_file()), path, notes)
    elif is_pattern(path):
        found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    else:
        raise TillerError(f"There is no file at {path}.")
    found = sorted(filter(Path.is_file, found), key=natural_order)
    if not (logs := _likeliest(list(filter(_is_log, found)))):
        raise TillerError(f"There is no file at {path} that ends in one of {', '.join(_KINDS)}.")
    if others := [each.name for each in sorted(set(found) - set(logs), key=natural_order)]:
        notes.append(
            f"These files are not read: {listed(others)}. If they are logs, give them their format's suffix, or choose"
            ' them with a pattern, as in "*.txt".'
        )
    return logs


def plain_files(paths: Iterable[Path], scratch: Path | None, notes: list[str]) -> Generator[File, None, None]:
    """Each log in `paths`. A compressed one is unpacked into `scratch`, and lasts until the next is asked for."""
    for path in paths:
        if (suffix := path.suffix.lower()) == ".zip":
            with refusing_damage(str(path)), zipfile.ZipFile(path) as archive:
                members = [PurePath(each.filename) for each in archive.infolist() if not each.is_dir()]
                _note_hidden(members, path, notes)
                shown = sorted((each for each in members if not is_hidden(each)), key=natural_order)
                require_modest_archive(archive, path, str(path))
                logs = _likeliest(list(filter(_kind, shown)))
                if others := sorted(set(shown) - set(logs), key=natural_order):
                    notes.append(f"These files in {path} are not read: {listed(others)}. If they are logs, unpack it.")
                for member in logs:
                    with unpacked(archive, member.as_posix(), scratch) as plain:
                        yield File(f"{path}/{member}", plain, _kind(member))
        elif suffix in _UNPACKERS:
            with refusing_damage(str(path)), path.open("rb") as raw, scratch_file(scratch) as plain:
                with _UNPACKERS[suffix](raw) as packed, plain.open("wb") as copy:
                    while block := packed.read(_BLOCK_BYTES):
                        limits.require_modest_unpacking(copy.tell() + len(block), raw.tell(), str(path))
                        copy.write(block)
                yield File(str(path), plain, _kind(path.with_suffix("")) or "CSV")
        else:
            yield File(str(path), path, _kind(path))


def require_modest_archive(archive: zipfile.ZipFile, path: Path, name: str) -> None:
    # The declared sizes can be trusted, since zipfile reads no further than they say.
    limits.require_modest_unpacking(sum(each.file_size for each in archive.infolist()), path.stat().st_size, name)


@contextlib.contextmanager
def unpacked(archive: zipfile.ZipFile, member: str, scratch: Path | None) -> Iterator[Path]:
    with scratch_file(scratch) as plain:
        with archive.open(member) as packed, plain.open("wb") as copy:
            while block := packed.read(_BLOCK_BYTES):
                copy.write(block)
        yield plain


@contextlib.contextmanager
def refusing_damage(name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGED as error:
        raise TillerError(f"{name} cannot be unpacked: {error}") from None


@contextlib.contextmanager
def scratch_file(scratch: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as folder:
        yield Path(folder, "unpacked")


def kind_of(path: PurePath) -> str:
    """The kind of log that a name ends in, under any suffix for compression."""
    return _KINDS.get(_content_suffix(path), "")


def _kind(path: PurePath) -> str:
    return _KINDS.get(path.suffix.lower(), "")


def _is_log(path: Path) -> bool:
    suffix = _content_suffix(path)
    return path.suffix.lower() == ".zip" or suffix in _KINDS or (path.suffix.lower() in _UNPACKERS and not suffix)


def _content_suffix(path: PurePath) -> str:
    return (path.with_suffix("") if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


def _likeliest(logs: list[_AnyPath]) -> list[_AnyPath]:
    def rank(path: PurePath) -> int:
        return next((at for at, suffixes in enumerate(_SECOND_CHOICE) if _content_suffix(path) in suffixes), -1)

    best = min(map(rank, logs), default=0)
    return [path for path in logs if rank(path) == best]


def is_hidden(path: PurePath) -> bool:
    """Spark, macOS and spreadsheets leave such files beside a log."""
    return any(part.startswith((".", "_", "~$")) for part in path.parts)


def _note_hidden(paths: Iterable[PurePath], folder: Path, notes: list[str]) -> None:
    """Only those that may be logs. The locks and shadows that programs keep of open files are none."""
    hidden = [each for each in paths if is_hidden(each) and kind_of(each) and not each.name.startswith(("._", "~$"))]
    if hidden:
        names = listed(sorted(hidden, key=natural_order))
        notes.append(f"These files in {folder} are not read, since a name starts with . or _: {names}.")


def natural_order(path: PurePath) -> list[Any]:
    return [int(piece) if at % 2 else piece for at, piece in enumerate(re.split(r"(\d+)", str(path)))]
