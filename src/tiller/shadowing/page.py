"""The page of trends of a shadow run."""

import numpy as np

from tiller.core.trees import Array
from tiller.data.plant.episodes import step_rows
from tiller.data.plant.read import PlantLog
from tiller.data.plant.trends import labelled, reading_panels, time_of
from tiller.models import Predictions
from tiller.reporting.trends import Trends, render_trends
from tiller.shadowing.differences import distances
from tiller.shadowing.replay import Replay
from tiller.shadowing.results import Shadow, facts
from tiller.tasks.policy import TaskPolicy

_CLOSE_UP = 240


def shadow_page(
    title: str, found: Shadow, policy: TaskPolicy, log: PlantLog, played: Replay, predictions: Predictions | None
) -> str:
    task, off, panels = policy.task, played.statuses < 0, reading_panels(log)
    for at, name in enumerate(task.actions):
        position = played.observations[:, len(task.readings) + at]
        logged, own = played.logged[:, at], played.actions[:, at]
        panels.append({f"{name}, by the policy": own, **labelled(log, name)})
        panels.append({f"the move of {name}, by the policy": own - position, "as logged": logged - position})
    panels += [labelled(log, name) for name in task.disturbances]
    panels.append({"status: 1 is outside the logs, and 2 is a bad reading": np.where(off, np.nan, played.statuses)})
    for at, name in enumerate(predictions.names if predictions else ()):
        assert predictions is not None
        expected = np.where(off, np.nan, found.plant.errors[name].expected)
        label = f"the model's error in {name} over the next {found.plant.horizon} steps"
        panels.append({label: _errors(log, predictions, at), "as expected": expected})

    length = min(_CLOSE_UP, len(off))
    apart = np.cumsum(np.append(0, distances(policy, played).sum(1) + 1e-9 * ~off))
    start = int((apart[length:] - apart[:-length]).argmax())
    trends = Trends(
        title=title,
        facts=facts(found),
        warnings=found.warnings,
        panels=panels,
        dropped=off,
        gaps=log.rows.grid.start,
        close_up=range(start, start + length),
        close_up_of="the policy and the log differ most. Each of the policy's actions starts from the logged position",
        label=lambda row: time_of(log, row),
    )
    return render_trends(trends)


def _errors(log: PlantLog, predictions: Predictions, at: int) -> Array:
    """For each kept row, that of the latest prediction."""
    assert log.data.task is not None
    squares = np.square(predictions.predicted[..., at].mean(0) - predictions.logged[..., at])
    starts, rows = step_rows(log.data.task, log.ages)[predictions.steps], np.arange(len(log.ages))
    latest = np.searchsorted(starts, rows, "right") - 1
    is_fresh = (latest >= 0) & (rows - starts[latest] <= log.ages)
    return np.where(is_fresh, np.sqrt(np.nanmean(squares, 1))[latest], np.nan)
