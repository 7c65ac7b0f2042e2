"""What a user's callbacks are shown."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TypeAlias

from tiller.core import Agent
from tiller.runs.run import Run


@dataclasses.dataclass(frozen=True, kw_only=True)
class Event:
    """What a callback is shown each time a row of metrics is logged."""

    run: Run
    agent: Agent
    metrics: Mapping[str, float]


Callback: TypeAlias = Callable[[Event], bool | None]
"""Returning True ends the run, with a checkpoint."""
