"""Several logs under one name: a list of them, or a folder or a pattern of datasets that are each a folder."""

import glob
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.data.io.formats.store import MANIFEST


@dataclass(frozen=True)
class LogList:
    entries: tuple[Any, ...]
    """Each is a path, a dataset or an object from Python."""


def entries_of(data: Any) -> list[Any]:
    """The logs that `data` lists, or itself alone. A list of dicts is one log, with a dict for each step or episode."""
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if is_list and any(isinstance(each, str | os.PathLike) or _is_log_object(each) for each in data):
        return list(data)
    return [data]


def paths_of(data: Any) -> list[Path]:
    """The paths that `data` is or lists, or none if any of it was made in code."""
    entries = entries_of(data)
    if all(isinstance(each, str | os.PathLike) for each in entries):
        return [Path(each).expanduser() for each in entries]
    return []


def without_repeats(logs: list[Any]) -> tuple[list[Any], list[str]]:
    """`logs` with each path once, and a note of any repeats. A copy would put held-out episodes into training."""
    places = [each.resolve() if isinstance(each, Path) else None for each in logs]
    firsts = {place: at for at, place in reversed(list(enumerate(places)))}
    again = {at: logs[at] for at, place in enumerate(places) if place and firsts[place] != at}
    note = f"These logs are listed more than once, and are read once: {listed(again.values())}."
    return [each for at, each in enumerate(logs) if at not in again], [note] * bool(again)


def holds_episodes(path: Path) -> bool:
    """Whether `path` is a store, a Minari dataset or an HDF5 file, none of which is a table."""
    from tiller.data.io.files import kind_of
    from tiller.data.io.formats.minari.read import minari_folder

    return (path / MANIFEST).is_file() or bool(minari_folder(path)) or kind_of(path) == "HDF5"


def is_dataset_folder(path: Path) -> bool:
    from tiller.data.io.formats.arrow import is_saved_dataset
    from tiller.data.io.formats.lerobot import is_lerobot

    return path.is_dir() and (holds_episodes(path) or is_saved_dataset(path) or is_lerobot(path))


def dataset_folders(path: Path, notes: list[str]) -> list[Path]:
    """The dataset folders that a pattern matches, or that lie anywhere in a folder which is not one itself."""
    from tiller.data.io.files import is_hidden, is_pattern, kind_of, natural_order

    if is_pattern(path):
        found = list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    elif path.is_dir() and not is_dataset_folder(path):
        found = [each for each in path.rglob("*") if not is_hidden(each.relative_to(path))]
    else:
        return []
    folders = set(filter(is_dataset_folder, found))
    outside = sorted((each for each in found if folders.isdisjoint(each.parents)), key=natural_order)
    if not (datasets := [each for each in outside if each in folders]):
        return []
    loose = [each for each in outside if each.is_file()]
    # A log beside a dataset may be the one that it was converted from, and its episodes would count twice.
    if logs := [each for each in loose if kind_of(each) and each.suffix not in (".json", ".txt")]:
        raise TillerError(f"{path} holds both {datasets[0]} and {logs[0]}. Choose with a pattern, or list the logs.")
    if loose:
        notes.append(f"These files are not read: {listed(each.name for each in loose)}.")
    return datasets


def _is_log_object(entry: Any) -> bool:
    is_frame = hasattr(entry, "__arrow_c_stream__") or hasattr(entry, "reset_index")
    return not isinstance(entry, Mapping) and (is_frame or hasattr(entry, "has_final_observation"))
