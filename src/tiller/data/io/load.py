"""The one way in for logs."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from tiller.core.errors import TillerError
from tiller.data.action_spaces import declare_actions
from tiller.data.columns import ACTION_OPTIONS, Columns, flag, given_options
from tiller.data.dataset import Dataset
from tiller.data.io.buffers import Allocator
from tiller.data.io.episodes import ReadContext
from tiller.data.io.formats.store import MANIFEST, read_store
from tiller.data.time_limits import declare_time_limit
from tiller.tasks import Task, TaskSource, as_task

if TYPE_CHECKING:
    from tiller.data.io.table.chunk import Chunk
    from tiller.data.plant.read import PlantLog


class Frame(Protocol):
    """A pandas or Polars data frame, or an Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


Log: TypeAlias = str | os.PathLike[str] | Frame | Mapping[str, Any] | Sequence[Mapping[str, Any]]
DataSource: TypeAlias = Dataset | Log


_WITH_A_TASK = (
    "reward",
    "episode",
    "time",
    "terminated",
    "truncated",
    "episode_start",
    "separate_files",
    "dates",
    "timezone",
    "time_limit",
)
_IN_ANY_FORMAT = (*ACTION_OPTIONS, "time_limit")


def load_dataset(log: Log, *, columns: Columns | None = None, task: TaskSource | None = None) -> Dataset:
    """Read and check a log. `columns` says whatever cannot be told from the log itself.

    `log` is a file, a folder or a pattern of CSV, workbooks, Parquet, JSON lines, NPZ or pickles, compressed or not; a
    D4RL or d3rlpy file; a Minari dataset or its id; or a store, which is read in place. From Python, it may also be a
    pandas or Polars frame, a dict of arrays with a row for each step, or a list of such dicts, one for each episode.

    With a `task`, the log is a plant's own export. The observations are then the task's readings and the positions in
    force, and the actions are positions.
    """
    return as_dataset(log, columns, task)


def as_dataset(
    data: DataSource, columns: Columns | None, task: TaskSource | None = None, scratch: Path | None = None
) -> Dataset:
    """With `scratch`, large arrays are kept in files there and not in memory."""
    data, context = open_log(data, columns, scratch)
    given, task = given_options(context.columns), as_task(task)
    if isinstance(data, Dataset) and data.task:
        _require_only((), context)
        return data if task is None else _under_same_task(data, data.task, task)
    if task:
        return read_with_task(data, task, context).data
    if isinstance(data, Dataset):
        _require_only(_IN_ANY_FORMAT, context)
        if not given:
            return data
        data, given = declare_time_limit(data, context.columns.time_limit), {**data.columns, **given}
    else:
        from tiller.data.io.table.read import read_table

        with opened(data, context) as content:
            data = content if isinstance(content, Dataset) else read_table(content, context)
        given |= {part: list(data.parts[part]) for part in ("observation", "action") if part in data.parts}
    return dataclasses.replace(declare_actions(data, context.columns, context.allocator), columns=given)


def own_task(data: DataSource | None) -> Task | None:
    """The task that a dataset or a store was made with."""
    if isinstance(data, str | os.PathLike) and os.path.isfile(Path(data).expanduser() / MANIFEST):  # noqa: PTH113
        data = read_store(Path(data).expanduser())
    return data.task if isinstance(data, Dataset) else None


def open_log(data: DataSource, columns: Columns | None, scratch: Path | None = None) -> tuple[Any, ReadContext]:
    """The log as a path, a dataset or an object from Python, and how it is to be read. A store is opened here."""
    if isinstance(data, str | os.PathLike):
        data = resolve_source(data)
    source = data.source if isinstance(data, Dataset) else str(data) if isinstance(data, Path) else "the data"
    if isinstance(data, Path) and (data / MANIFEST).is_file():
        data = read_store(data)
    return data, ReadContext(source, columns or Columns(), Allocator(source, scratch))


def read_with_task(log: Any, task: Task, context: ReadContext) -> "PlantLog":
    from tiller.data.plant.read import read_plant_log, wanted_tags

    given = given_options(context.columns)
    if others := [name for name in given if name not in _WITH_A_TASK]:
        raise TillerError(f"{flag(others[0])} has no use beside a task, which names the columns and bounds itself.")
    with as_table(log, context := dataclasses.replace(context, tags=wanted_tags(task))) as chunks:
        plant = read_plant_log(chunks, task, context)
    return dataclasses.replace(plant, data=dataclasses.replace(plant.data, columns=given))


@contextlib.contextmanager
def as_table(log: Any, context: ReadContext) -> Iterator[Iterable["Chunk"]]:
    """The chunks of any log, even of one that is already split into episodes."""
    from tiller.data.plant.logged_episodes import as_chunks

    with opened(log, context) as content:
        if isinstance(content, Dataset):
            context.notes += content.notes
        yield as_chunks(content) if isinstance(content, Dataset) else content


def _under_same_task(data: Dataset, own: Task, task: Task) -> Dataset:
    """A dataset cannot be read again, but the length of the history changes none of its arrays."""
    task = dataclasses.replace(task, period=task.period or own.period, history=task.history or own.history)
    task = dataclasses.replace(task, episode=task.episode or own.episode)
    if dataclasses.replace(task, history=own.history) != own or task.observed != own.observed:
        raise TillerError(f"{data.source} was already read with another task. Give the plant's own log instead.")
    return data if task == own else dataclasses.replace(data, task=task)


def resolve_source(path: str | os.PathLike[str]) -> Path:
    """The path that `path` stands for: itself, or for a Minari id its folder, after any download."""
    path = Path(path).expanduser()
    if path.exists():
        return path
    from tiller.data.io.formats.minari.read import fetch_minari, is_minari_id

    return fetch_minari(path.as_posix()) if is_minari_id(path) else path


@contextlib.contextmanager
def opened(log: Any, context: ReadContext) -> Iterator["Dataset | Iterable[Chunk]"]:
    """The chunks of a table, or the dataset of a format that holds its own episodes."""
    # Imported here, so that training online or from a store does not load Arrow.
    from tiller.data.io.files import File, find_files, plain_files
    from tiller.data.io.formats import arrays, delimited, hdf5, json_lines, workbook
    from tiller.data.io.formats.minari import read as minari
    from tiller.data.io.formats.parquet import read as parquet

    if isinstance(log, Dataset):
        yield declare_time_limit(log, context.columns.time_limit)
        return
    if not isinstance(log, Path):
        yield arrays.read_object(log, context.source, context)
        return
    if folder := minari.minari_folder(log):
        _require_only(_IN_ANY_FORMAT, context)
        yield minari.read_minari(folder, context)
        return
    readers = {
        "CSV": delimited.read_delimited,
        "workbook": workbook.read_workbook,
        "Parquet": parquet.read_parquet,
        "JSON lines": json_lines.read_json_lines,
        "NPZ": arrays.read_npz,
        "pickle": arrays.read_pickle,
    }

    def chunks(files: Iterable[File], first: File) -> Generator["Chunk", None, None]:
        for file in files:
            if file.kind != first.kind:
                raise TillerError(
                    f'{log} holds both {first.name} and {file.name}. Choose with a pattern, as in "*.csv".'
                )
            yield from readers[file.kind](file, context)

    with contextlib.closing(plain_files(find_files(log, context.notes), context.allocator.folder)) as files:
        if (first := next(files, None)) is None:
            raise TillerError(f"{log} holds no kind of log that Tiller reads.")
        if first.kind != "HDF5":
            with contextlib.closing(chunks(itertools.chain([first], files), first)) as table:
                yield table
            return
        _require_only((*_IN_ANY_FORMAT, "episode_length"), context)
        data = hdf5.read_hdf5(first, context)
        if second := next(files, None):
            raise TillerError(f"{log} holds both {first.name} and {second.name}, but an HDF5 log is one file.")
        yield data


def _require_only(options: Sequence[str], context: ReadContext) -> None:
    if others := [name for name in given_options(context.columns) if name not in options]:
        raise TillerError(
            f"{flag(others[0])} is for a table only, and {context.source} is already split into its parts."
        )
