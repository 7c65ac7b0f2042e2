"""The checks that every agent should pass, in one call."""

from collections.abc import Sequence

from tiller.core import AgentConfig, EncoderFactory
from tiller.testing.behaviour import check_learning, check_time_limits
from tiller.testing.problems import Actions
from tiller.testing.repeatability import check_saving, check_seeding


def check_agent(
    config: AgentConfig,
    *,
    updates: int | None = None,
    env_steps: int | None = None,
    actions: Sequence[Actions] = ("continuous", "discrete"),
    seed: int = 0,
    encoder: EncoderFactory | None = None,
    team: bool = False,
) -> None:
    """Check seeding, saving, learning and time limits, and raise an AssertionError that explains the first to fail.

    `updates` trains from a log of random play in a tiny environment, `env_steps` trains online in it, and both together
    fine-tune. Small networks need a few hundred updates or one or two thousand steps. `actions` names the kinds of
    action that the agent supports. `seed` and `encoder` are as for `train`. No file is left behind.

    With `team`, two members each play the environment, and each is checked alone through `policy.member(name)`.
    """
    for check in (check_seeding, check_saving, check_learning, check_time_limits):  # The quick ones come first.
        check(config, updates=updates, env_steps=env_steps, actions=actions, seed=seed, encoder=encoder, team=team)
