"""Seeded evaluation in a simulator."""

from dataclasses import dataclass

import numpy as np
from torch import nn

from tiller.core import AgentConfig, EncoderFactory, Policy, TillerError
from tiller.envs import EnvOptions, play_episodes, with_options
from tiller.envs.making import EnvSource
from tiller.training import Run, load_policy
from tiller.training.hardware import use_threads
from tiller.training.run import RunSource


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """Undiscounted returns, with their mean and population deviation."""

    mean_return: float
    std_return: float
    episodes: int
    returns: list[float]


def eval(
    run: RunSource | Policy,
    *,
    env: EnvSource | None = None,
    episodes: int = 10,
    seed: int = 0,
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Evaluation:
    """Score a run, or a policy, over `episodes` episodes, where episode i is seeded `seed` + i.

    `env` defaults to the one the run was trained with, and gets the run's `EnvOptions`.
    `agent` and `encoder` are as for `load_policy`.
    """
    policy: Policy
    options = None
    if isinstance(run, nn.Module):
        policy = run
    else:
        folder = Run(run)  # type: ignore[arg-type]
        env = env or _stored_env(folder)
        options = EnvOptions(**folder.config["env_options"])
        policy = load_policy(folder, agent=agent, encoder=encoder)
    if env is None:
        raise TillerError("There is no environment on record to evaluate in. Name one with --env.")
    with use_threads(1):  # Batches this small gain nothing from more, and the score then has one value on a machine.
        returns = play_episodes(policy, with_options(env, options), episodes, seed)
    return Evaluation(
        mean_return=float(np.mean(returns)), std_return=float(np.std(returns)), episodes=episodes, returns=returns
    )


def _stored_env(run: Run) -> str | None:
    env = run.config["env"]
    if env and ":" in env:
        raise TillerError(f"The run's environment imports a module, which opening a run never does. Pass --env {env}.")
    return env
