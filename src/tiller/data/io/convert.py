"""Rewrites a log in another format, without holding it in memory."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias, get_args

from tiller.core.atomic import require_new_path, scratch_beside
from tiller.core.errors import TillerError, require_known
from tiller.core.specs import Box, Spec, Specs
from tiller.core.trees import Array, map_tree
from tiller.data.columns import Columns
from tiller.data.dataset import Dataset
from tiller.data.io.formats.store import write_store
from tiller.data.io.load import DataSource, as_dataset
from tiller.data.spec_matching import record_specs
from tiller.tasks import TaskSource

Format: TypeAlias = Literal["store", "parquet", "minari"]


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """What was written. It can be passed wherever a path is taken."""

    path: str
    format: Format
    episodes: int
    steps: int
    warnings: tuple[str, ...]

    def __fspath__(self) -> str:
        return self.path


def convert(
    data: DataSource,
    *,
    to: str | os.PathLike[str],
    format: Format | None = None,
    columns: Columns | None = None,
    task: TaskSource | None = None,
) -> Conversion:
    """Write any log that `load_dataset` reads to the new path `to`, which appears whole or not at all.

    By default, a name that ends in .parquet gives Parquet, one that ends in a version such as -v0 gives a Minari
    dataset, and one with .tiller or no suffix gives a store, which training reads in place.
    Only a store keeps a `task`.
    """
    path = Path(to).expanduser()
    format = format or _format_of(path)
    require_known(format, get_args(Format), "a format that Tiller writes")
    require_new_path(path)
    with scratch_beside(path.resolve()) as scratch:
        log = as_dataset(data, columns, task, scratch)
        warnings = log.warnings
        if log.task and format != "store":
            warnings += (
                "This format holds the steps, but not the task. A policy trained from it has no history and no move"
                " limits, so convert to a store (.tiller) if you want those.",
            )
        if format == "minari":
            warnings += _write_minari(path, log)
        elif format == "parquet":
            from tiller.data.io.formats.parquet.write import write_parquet

            write_parquet(path, log)
        else:
            write_store(path, log)
    return Conversion(path=str(path), format=format, episodes=log.episodes, steps=log.steps, warnings=warnings)


def _format_of(path: Path) -> Format:
    if (suffix := path.suffix.lower()) in (".parquet", ".pq"):
        return "parquet"
    if re.search(r"-v\d+$", path.name):
        return "minari"
    if suffix in ("", ".tiller"):
        return "store"
    raise TillerError(
        f"Tiller does not write {suffix} files. End --to in .tiller for a store, .parquet for Parquet or -v0 for"
        " Minari, or give --format."
    )


def _write_minari(path: Path, log: Dataset) -> tuple[str, ...]:
    from tiller.data.io.formats.minari.write import episodes_of, write_minari

    def as_logged(spec: Spec, values: Array) -> Spec:  # Values are stored in the dtype of their space.
        return (
            Box(spec.shape, spec.low, spec.high, values.dtype)
            if isinstance(spec, Box) and values.dtype.kind == "f"
            else spec
        )

    specs = Specs(
        observation=map_tree(as_logged, log.specs.observation, log.observations),
        action=as_logged(log.specs.action, log.actions),
        declared_action=log.specs.declared_action,
    )
    write_minari(path, specs, episodes_of(log), {"tiller": record_specs(log)})
    if not (missing := int((~log.has_final_observation & ~log.terminated).sum())):
        return ()
    return (
        f"Minari needs a final observation, so {missing:,} truncated episodes repeat the one before. Tiller leaves the"
        " copies out when it reads them, but other libraries will bootstrap from them.",
    )
