"""What a user can say about how to read a log."""

import dataclasses
from typing import Annotated, Any, Literal, TypeAlias

import pydantic

from tiller.core.config import Count, settings
from tiller.tasks.task import require_timezone

PARTS = (
    "observation",
    "action",
    "reward",
    "episode",
    "time",
    "terminated",
    "truncated",
    "episode_start",
    "next_observation",
    "action_mask",
)
_DISCRETE = ("action_count", "action_labels")
_CONTINUOUS = ("action_low", "action_high", "rescale_actions")
ACTION_OPTIONS = ("action_kind", *_DISCRETE, *_CONTINUOUS)
IN_ANY_FORMAT = (*ACTION_OPTIONS, "time_limit")
NAME_THE_REWARD = "If a table has one under another name, give that with --columns.reward."
Names: TypeAlias = Annotated[
    tuple[str, ...], pydantic.BeforeValidator(lambda given: (given,) if isinstance(given, str) else given)
]


@settings
class Columns:
    """How to read a log. Columns go by name or pattern ("temp_*"), in any letter case. Usual names need no mention."""

    observation: Names = ()
    """What was measured before acting. Usually obs*, observation* or state*. "*" is every column with no other part."""
    action: Names = ()
    """What was done. Usually act or action*."""
    reward: str | None = None
    """What the action earned. Cloning needs none."""
    episode: str | None = None
    """An id that the rows of one episode share."""
    time: str | None = None
    """A number or date that orders the rows, or its parts, as in "Date+Hour". "" keeps the order of the file."""
    terminated: str | None = None
    """A flag: the task ended with this step. Usually terminated, terminal or done."""
    truncated: str | None = None
    """A flag: the episode was cut short after this step. Usually truncated or timeout."""
    episode_start: str | None = None
    """A flag: this step begins an episode. Usually episode_start or is_first."""
    next_observation: Names = ()
    """What was measured after acting, in the order of the observations. Usually next_obs* or obs_next*."""
    action_mask: Names = ()
    """Which discrete actions were legal: one list column, or a column for each action."""
    episode_length: Count | None = None
    """Cut the log, or each longer episode, after this many steps."""
    separate_files: bool = False
    """No episode runs on into another file, so an id that two files share is two episodes."""
    dates: Literal["day-first", "month-first", "year-first"] | None = None
    """How to read a date such as 01/02/03."""
    timezone: str | None = None
    """The zone of local times, such as Europe/Berlin, for reading across a change of the clocks."""
    action_kind: Literal["continuous", "discrete"] | None = None
    """What kind the action is. By default, labels and a few whole numbers are discrete."""
    action_count: tuple[Count, ...] = ()
    """The actions are the ids from 0 to one below this. Several counts make a multi-discrete action."""
    action_labels: tuple[int | float | str, ...] = ()
    """Every action there is, whether or not it was logged."""
    action_low: tuple[float, ...] = ()
    """The lower bound of a continuous action, or of each element. By default the least logged."""
    action_high: tuple[float, ...] = ()
    """The upper bound, likewise."""
    rescale_actions: bool = False
    """The actions were logged from -1 to 1, and are to be mapped onto the bounds."""
    time_limit: Literal["auto", "longest", "none"] = "auto"
    """Whether a time limit cut the longest episodes, or none, so that every logged termination is real."""
    layout: Literal["auto", "steps", "dreamer-v2", "dreamer-v3", "rlds", "episodes"] = "auto"
    """What a row holds: a step, an observation as one of these libraries logs it, or a whole episode."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark of numbers that are written as text. The other mark may then group thousands."""
    keep_totals: bool = False
    """A row that looks like a total, a footer or a comment is data, and is not to be left out."""

    def __post_init__(self) -> None:
        if self.timezone:
            require_timezone(self.timezone)
        given = given_options(self)
        discrete = [name for name in _DISCRETE if name in given]
        continuous = [name for name in _CONTINUOUS if name in given]
        excluded = {None: [], "continuous": discrete, "discrete": continuous}[self.action_kind]
        for clash in (discrete, discrete[:1] + continuous[:1], ["action_kind", *excluded[:1]]):
            if len(clash) > 1:
                raise ValueError(f"{flag(clash[0])} and {flag(clash[1])} contradict each other")
        if self.rescale_actions and not (self.action_low and self.action_high):
            raise ValueError(f"{flag('rescale_actions')} needs {flag('action_low')} and {flag('action_high')}")


def given_options(columns: Columns) -> dict[str, Any]:
    """The options that differ from their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(columns)}
    return {name: getattr(columns, name) for name in defaults if getattr(columns, name) != defaults[name]}


def flag(option: str) -> str:
    return f"--columns.{option.replace('_', '-')}"
