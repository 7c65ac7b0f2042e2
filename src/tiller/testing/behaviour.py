"""Checks on what a trained policy chooses."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Unpack

import numpy as np

from tiller.core import AgentConfig, Policy, preserve_rng
from tiller.envs import Actor
from tiller.testing.problems import Barrier, Investment, Problem, Signpost
from tiller.testing.trials import Experiment, Options, players, trials

_BUDGET_HINT = "If the algorithm is right, give it a larger budget, a higher learning rate or faster targets."


def check_learning(config: AgentConfig, **options: Unpack[Options]) -> None:
    """The agent learns a one-step task whose best action depends on the observation. Options are `check_agent`'s."""
    for trial, policy in _trained(config, Signpost, options):
        env = Signpost(trial.actions)
        low, high = ([_lever(policy, env, (sign, noise)) for noise in (-0.5, 0, 0.5)] for sign in (-1, 1))
        if not (max(low) < 0.3 and min(high) > 0.7):
            raise trial.failure(
                f"did not learn a one-step task. As shares of the action range, it chose {np.mean(low):.2f} where 0 is"
                f" best and {np.mean(high):.2f} where 1 is best; each choice must be within 0.3. {_BUDGET_HINT}"
            )


def check_time_limits(config: AgentConfig, **options: Unpack[Options]) -> None:
    """The agent looks past a time limit, and not past a termination. Options are `check_agent`'s.

    The discount must be about 0.8 or more. A cloning agent must favour the best quarter of the episodes, or fewer.
    """
    for trial, policy in _trained(config, Investment, options):
        env = Investment(trial.actions)
        if not (stake := _lever(policy, env, env.FAILING)) < 0.4:
            raise trial.failure(
                f"seems to take termination for truncation: it staked {stake:.2f} (0 is best, under 0.4 passes) on a"
                f" reward that could only come after the task's end. Never bootstrap there. {_BUDGET_HINT}"
            )
        if not (stake := _lever(policy, env, env.SOUND)) > 0.6:
            raise trial.failure(
                f"seems to take truncation for termination: it staked {stake:.2f} (1 is best, over 0.6 passes) on a"
                f" reward that a time limit often hides. Bootstrap from the final observation there. {_BUDGET_HINT}"
            )


def check_masks(config: AgentConfig, **options: Unpack[Options]) -> None:
    """The agent takes only legal actions, whether or not it explores. Options are `check_agent`'s."""
    for trial in (trial for trial in trials(config, **options) if trial.actions == "discrete"):
        env = Barrier(trial.actions)
        for policy, explore in itertools.product(players(trial.train_briefly(Barrier)[1]), (False, True)):
            actor = Actor(policy, explore=explore)
            with preserve_rng():
                for seed in range(50):
                    actor.reset()
                    observation, info = env.reset(seed=seed)
                    env.step(actor(observation, action_mask=info["action_mask"]))


def _trained(config: AgentConfig, problem: type[Problem], options: Options) -> Iterator[tuple[Experiment, Policy]]:
    return ((trial, policy) for trial in trials(config, **options) for policy in players(trial.train(problem).policy))


def _lever(policy: Policy, env: Problem, observation: Sequence[float]) -> float:
    return env.lever(Actor(policy)(np.array(observation, np.float32)))
