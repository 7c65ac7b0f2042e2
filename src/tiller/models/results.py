"""What `tiller model` says of a model."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["settles", "integrates", "does not settle", "no effect", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Accuracy:
    """The error of open-loop predictions of one measurement, over the first `horizon` steps, in its own unit."""

    rmse: float
    unchanged_rmse: float
    """The error of predicting no change."""


@dataclass(frozen=True, kw_only=True)
class Response:
    """How a measurement answers a step in an action, on average over the logged operating points.

    Times are in the report's `time_unit`. A figure that the response does not have, or the log cannot show, is None.
    """

    kind: Kind
    gain: float | None = None
    """The final change for each unit of the action. Where the measurement integrates, its change in a unit of time."""
    gain_low: float | None = None
    gain_high: float | None = None
    """The ends of a 90% interval, from the members' spread. It leaves out any error that they share."""
    dead_time: float | None = None
    time_constant: float | None = None
    """From the end of the dead time to 63% of the final change."""
    inverse: bool = False
    """Whether it first moves the wrong way. The dead time then includes that."""


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """How well a model predicts, what it says of the plant, and whether to believe that."""

    trusted: bool
    """False if any of `doubts` holds."""
    doubts: list[str]
    """Why the model cannot be trusted, each with what would help."""
    warnings: list[str]
    """What else to know."""
    horizon: int
    """In steps."""
    tested_on: str
    fit: dict[str, Accuracy]
    """By measurement."""
    outside: float
    """The share of those predictions that asked the model about values outside the range that it was fitted on."""
    responses: dict[str, dict[str, Response]]
    """By action, and then by measurement. There are none for discrete actions."""
    time_unit: Literal["seconds", "steps"]
    history: int
    """How many of the latest steps the model sees one by one."""
    memory: int
    """About how many steps it looks back in all, with its moving averages."""
