"""A team as one agent. Its actions and its reward spec are keyed by member, and its observation is a dict:

    members       each member's own observation, by name; blank while that member is absent
    status        (M,): each member's `Status`
    rewards       (M,): the reward that came to each member with this observation
    action_masks  the legal actions of each member that has choices, by name; left out if none has
    state         the environment's global state; left out if it has none

An axis of members is in the order of `team_members`.
"""

import enum
import re
from collections.abc import Mapping

from tiller.core.specs import Specs


class Status(enum.IntEnum):
    """A member's part in the episode. One that leaves is shown once more, and is absent from then on."""

    ABSENT = 0
    ACTING = 1
    TRUNCATED = 2
    TERMINATED = 3


def team_members(specs: Specs) -> list[str]:
    """The names of a team's members, sorted as text. A lone agent has none."""
    return sorted(specs.reward) if isinstance(specs.reward, Mapping) else []


def member_specs(specs: Specs, name: str) -> Specs:
    """What one member sees and does."""
    assert isinstance(specs.observation, Mapping) and isinstance(specs.action, Mapping)
    observations = specs.observation["members"]
    assert isinstance(observations, Mapping)
    return Specs(observation=observations[name], action=specs.action[name])


def group_of(name: str) -> str:
    """A member's name without its number: "adversary_2" is in the group "adversary"."""
    return re.sub(r"[_\-. ]?\d+$", "", name)
