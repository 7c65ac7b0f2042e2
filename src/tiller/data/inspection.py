"""A summary of what a log holds."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tiller.core.atomic import write_atomic
from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.core.specs import Box, Discrete, describe_spec, spec_leaves
from tiller.core.trees import lookup
from tiller.data.columns import Columns
from tiller.data.dataset import Dataset
from tiller.data.io.load import DataSource, as_dataset, open_log, own_task, read_with_task
from tiller.data.plant.summary import PlantSummary
from tiller.data.ranges import element_names, extremes
from tiller.tasks import Task, TaskSource, as_task

_MOST_RANGES = 64


@dataclass(frozen=True, kw_only=True)
class Inspection:
    """What a log holds. Returns are undiscounted, and `terminated` and `truncated` count episodes.

    The returns are None if the log has no reward.
    """

    episodes: int
    steps: int
    terminated: int
    truncated: int
    min_length: int
    max_length: int
    mean_return: float | None
    min_return: float | None
    max_return: float | None
    observation: str
    action: str
    columns: dict[str, tuple[str, ...]]
    """For a table, the columns that play each part."""
    ranges: dict[str, tuple[float, float]]
    """The least and the greatest value of each element, or of a whole array of more than 64."""
    warnings: tuple[str, ...]
    plant: PlantSummary | None = None
    """With a task, what became of the log's rows, and whether it can teach anything."""


def inspect(
    data: DataSource,
    *,
    columns: Columns | None = None,
    task: TaskSource | None = None,
    to: str | os.PathLike[str] | None = None,
) -> Inspection:
    """Summarise a dataset, or any log that `load_dataset` reads. With a `task`, `to` names an HTML page of trends."""
    data = as_dataset(data, columns, task) if to is None else _read_and_draw(data, columns, as_task(task), Path(to))
    return Inspection(
        episodes=data.episodes,
        steps=data.steps,
        terminated=int(data.terminated.sum()),
        truncated=int((~data.terminated).sum()),
        min_length=int(data.lengths.min()),
        max_length=int(data.lengths.max()),
        mean_return=float(data.returns.mean()) if data.has_rewards else None,
        min_return=float(data.returns.min()) if data.has_rewards else None,
        max_return=float(data.returns.max()) if data.has_rewards else None,
        observation=describe_spec(data.specs.observation),
        action=_describe_action(data),
        columns=dict(data.parts),
        ranges=dict(_ranges(data)),
        warnings=data.warnings,
        plant=data.summary,
    )


def _read_and_draw(data: DataSource, columns: Columns | None, task: Task | None, page: Path) -> Dataset:
    from tiller.data.plant.trends import trends_page

    if page.suffix.lower() not in (".html", ".htm"):
        raise TillerError(f"The trends are an HTML page, so {page} must end in .html.")
    if task is None or own_task(data):
        raise TillerError(
            "The page of trends is drawn from a plant's own log and a task. Give both, or leave out --to."
        )
    log, context = open_log(data, columns)
    plant = read_with_task(log, task, context)
    write_atomic(page, trends_page(plant).encode(errors="replace"))
    return plant.data


def _describe_action(data: Dataset) -> str:
    spec = data.specs.action
    if isinstance(spec, Box) and not data.action_owner:
        return f"{spec}, bounded by the extremes logged"
    if isinstance(spec, Box):
        return f"{spec}, bounded within {spec.low.min():.6g} and {spec.high.max():.6g}"
    return f"one of {listed(spec.labels)}" if isinstance(spec, Discrete) and spec.labels else str(spec)


def _ranges(data: Dataset) -> Iterator[tuple[str, tuple[float, float]]]:
    rewards = [("reward", data.rewards)] if data.has_rewards else []
    for part, tree in (("observation", data.observations), ("action", data.actions), *rewards):
        for path, leaf in spec_leaves(getattr(data.specs, part)).items():
            if isinstance(leaf, Discrete) and leaf.labels:
                continue
            name, (low, high) = f"{part}.{path}" if path else part, extremes(lookup(tree, path))
            if low.size > _MOST_RANGES:
                yield name, (float(low.min()), float(high.max()))
            else:
                bounds = zip(map(float, low.flat), map(float, high.flat), strict=True)
                yield from zip(element_names(name, leaf), bounds, strict=True)
