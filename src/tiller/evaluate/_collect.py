"""Recording a policy's episodes as a Minari dataset."""

import contextlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import optree

from tiller.core import (
    AgentConfig,
    Box,
    EncoderFactory,
    Experience,
    Policy,
    TillerError,
    Tree,
    preserve_rng,
    seed_everything,
    team_members,
)
from tiller.core.runtime.devices import use_threads
from tiller.core.specs import spec_leaves
from tiller.data.io.formats.minari.write import Episode, write_minari
from tiller.envs import Collector, make_vector_env, specs_from_env
from tiller.envs.episodes import MAX_EPISODE_STEPS, acting, first_episodes
from tiller.envs.making import EnvSource, make_env, require_fit
from tiller.envs.task_adapter import adapted
from tiller.evaluate.inputs import policy_and_env, require_env
from tiller.nn import RandomPolicy
from tiller.runs import Run
from tiller.runs.run import RunSource

_SIDE_BY_SIDE, _IMAGES_SIDE_BY_SIDE = 32, 2  # Episodes are held in memory until they are written.


@dataclass(frozen=True, kw_only=True)
class Collection:
    """A dataset that `collect` wrote, with its undiscounted returns. It serves wherever a path does."""

    path: str
    episodes: int
    steps: int
    mean_return: float
    returns: list[float]

    def __fspath__(self) -> str:
        return self.path


def collect(
    run: RunSource | Policy,
    env: EnvSource | None = None,
    *,
    episodes: int,
    to: RunSource,
    seed: int = 0,
    explore: bool = False,
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Collection:
    """Write `episodes` episodes of a run, a policy or "random" to the new folder `to`. Episode i is seeded `seed` + i.

    The policy takes its best actions, or with `explore` acts as it would in training. `env` defaults to the one the run
    was trained with, and gets the run's `EnvOptions`. `agent` and `encoder` are as for `load_policy`.
    """
    if episodes < 1:
        raise TillerError(f"The number of episodes must be at least 1, got {episodes}.")
    if seed < 0:
        raise TillerError(f"The seed must not be negative, got {seed}.")
    policy: Policy
    if run == "random":
        env_source = require_env(env)
        policy = RandomPolicy(specs_from_env(env_source))
    else:
        policy, env_source = policy_and_env(run, env, agent, encoder)
    policy = adapted(policy, env_source)
    if team_members(policy.specs):
        raise TillerError(
            "A Minari dataset holds the episodes of a lone agent, so those of a team cannot be collected."
        )
    author = "random" if run == "random" else type(run).__name__ if hasattr(run, "act") else Run(run).config["agent"]
    returns, steps = list[float](), 0

    def counted(played: Iterator[Episode]) -> Iterator[Episode]:
        nonlocal steps
        for episode in played:
            returns.append(float(episode.rewards.sum()))
            steps += len(episode.rewards)
            yield episode

    with preserve_rng(), use_threads(1):
        seed_everything(seed)
        specs, metadata = require_fit(policy.specs, env_source), {"algorithm_name": author} | _env_spec(env_source)
        with contextlib.closing(_play(policy, env_source, episodes, seed, explore)) as played:
            write_minari(Path(to), specs, counted(played), metadata)
    return Collection(
        path=str(Path(to)), episodes=episodes, steps=steps, mean_return=float(np.mean(returns)), returns=returns
    )


def _env_spec(env: EnvSource) -> dict[str, str]:
    """What lets Minari make the environment again, where an id alone describes it."""
    if isinstance(env, str):
        with contextlib.closing(make_env(env)) as made, contextlib.suppress(TypeError, ValueError):
            return {"env_spec": made.spec.to_json()} if made.spec else {}
    return {}


def _play(policy: Policy, env: EnvSource, episodes: int, seed: int, explore: bool) -> Generator[Episode, None, None]:
    leaves = spec_leaves(policy.specs.observation).values()
    width = _IMAGES_SIDE_BY_SIDE if any(isinstance(leaf, Box) and leaf.is_image for leaf in leaves) else _SIDE_BY_SIDE
    for first in range(0, episodes, width):
        count, steps = min(width, episodes - first), list[Experience]()
        with contextlib.closing(make_vector_env(env, count)) as envs, acting(policy) as device:
            collector = Collector(envs, policy, seed + first, device)
            lengths = np.zeros(count, int)
            for step, running in first_episodes(collector, MAX_EPISODE_STEPS, explore=explore):
                steps.append(step)
                lengths += running
        for env_index in range(count):
            yield _episode(steps[: lengths[env_index]], env_index, seed + first + env_index)


def _episode(steps: list[Experience], env_index: int, seed: int) -> Episode:
    def stack(trees: list[Tree]) -> Tree:
        return optree.tree_map(lambda *batches: np.stack([batch[env_index] for batch in batches]), *trees)

    last = steps[-1]
    masks = [*(step.action_mask for step in steps), last.next_action_mask]
    given = next((mask for mask in masks if mask is not None), None)
    return Episode(
        observations=stack([*(step.observation for step in steps), last.next_observation]),
        actions=stack([step.action for step in steps]),
        rewards=stack([step.reward for step in steps]),
        terminated=bool(last.terminated[env_index]),
        action_masks=None if given is None else stack([np.ones_like(given) if m is None else m for m in masks]),
        seed=seed,
    )
