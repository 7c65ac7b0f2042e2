"""What the page of trends shows of a plant's log."""

import numpy as np

from tiller.core.trees import Array
from tiller.data.plant.read import PlantLog
from tiller.data.plant.stretches import run_lengths
from tiller.reporting.trends import Trends, render_trends
from tiller.tasks.task import Task

_CLOSE_UP = 400


def trends_page(log: PlantLog) -> str:
    data, grid, task = log.data, log.rows.grid, log.data.task
    assert task is not None and data.summary is not None
    trends = Trends(
        title=data.source,
        facts=data.summary.facts(),
        warnings=data.warnings,
        panels=[*reading_panels(log), *(labelled(log, name) for name in (*task.actions, *task.disturbances))],
        dropped=log.ages < 0,
        gaps=grid.start,
        close_up=_most_active_rows(task, log),
        label=lambda row: time_of(log, row),
    )
    return render_trends(trends)


def labelled(log: PlantLog, name: str) -> dict[str, Array]:
    assert log.data.task is not None
    details = ", ".join(filter(None, [log.data.task.tags[name].column or "drawn", log.units.get(name)]))
    return {f"{name} ({details})": log.rows.grid.values[name]}


def reading_panels(log: PlantLog) -> list[dict[str, Array]]:
    """One for each measurement, with its setpoints."""
    task = log.data.task
    assert task is not None
    panels = {name: labelled(log, name) for name in task.measurements}
    for name, tag in task.setpoints.items():
        panels[tag.of] |= labelled(log, name)
    return list(panels.values())


def time_of(log: PlantLog, row: int) -> str:
    return log.timeline.describe(log.rows.grid.source_rows[row]) if log.timeline else f"row {row:,}"


def _most_active_rows(task: Task, log: PlantLog) -> range:
    """The unbroken rows over which the actions travel furthest."""
    length = min(int(run_lengths(log.ages >= 0, log.ages == 0)[1].max()), _CLOSE_UP)
    moves = sum(
        np.abs(np.diff(log.rows.grid.values[name])) / (tag.high - tag.low) for name, tag in task.actions.items()
    )
    travelled, ends = np.nancumsum(np.append(0, moves)), np.flatnonzero(log.ages >= length - 1)
    end = int(ends[(travelled[ends] - travelled[ends - length + 1]).argmax()])
    return range(end - length + 1, end + 1)
