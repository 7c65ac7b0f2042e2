"""The one way in for logs on disk, and a summary of what they hold."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from tiller.core.errors import TillerError
from tiller.core.specs import describe_spec
from tiller.data.columns import Columns
from tiller.data.dataset import Dataset

DataSource: TypeAlias = Dataset | str | Path


def load_dataset(path: str | Path, *, columns: Columns | None = None) -> Dataset:
    """Read and check a log: a Minari folder, D4RL or d3rlpy 1.x HDF5, or a table (.csv, .tsv) with `columns`."""
    path = Path(path)
    if not path.exists():
        raise TillerError(f"There is no file at {path}.")
    suffix = path.suffix.lower() if path.is_file() else None
    if suffix in (".csv", ".tsv"):
        from tiller.data.readers.table import read_table

        return read_table(path, columns or Columns())
    from tiller.data.minari import minari_folder, read_minari

    if not (is_minari := minari_folder(path) is not None) and suffix not in (".h5", ".hdf5"):
        raise TillerError(
            f"{path} is not a kind of log that Tiller reads: a .csv, .tsv, .h5 or .hdf5 file, or a Minari folder."
        )
    if columns not in (None, Columns()):
        raise TillerError(f"Columns can be named for a table only, and {path} is stored as HDF5.")
    from tiller.data.readers.hdf5 import read_hdf5

    return read_minari(path) if is_minari else read_hdf5(path)


def as_dataset(data: DataSource, columns: Columns | None) -> Dataset:
    if not isinstance(data, Dataset):
        return load_dataset(data, columns=columns)
    if columns not in (None, Columns()):
        raise TillerError("Columns can be named for a table only, and this dataset is already loaded.")
    return data


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What a log holds. Returns are undiscounted, and `terminated` and `truncated` count episodes."""

    episodes: int
    steps: int
    terminated: int
    truncated: int
    mean_return: float
    min_return: float
    max_return: float
    observation: str
    action: str
    columns: dict[str, tuple[str, ...]]
    warnings: tuple[str, ...]


def inspect(data: DataSource, *, columns: Columns | None = None) -> Inspection:
    """Summarise a dataset, or the log at a path."""
    data = as_dataset(data, columns)
    return Inspection(
        episodes=data.episodes,
        steps=data.steps,
        terminated=int(data.terminated.sum()),
        truncated=int((~data.terminated).sum()),
        mean_return=float(data.returns.mean()),
        min_return=float(data.returns.min()),
        max_return=float(data.returns.max()),
        observation=describe_spec(data.specs.observation),
        action=str(data.specs.action),
        columns=dict(data.parts),
        warnings=data.warnings,
    )
