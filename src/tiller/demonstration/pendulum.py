"""A small Decision Transformer, trained on the Pendulum log that ships with Tiller."""

from dataclasses import dataclass
from pathlib import Path

import gymnasium as gym
import numpy as np

from tiller.agents import DTConfig
from tiller.core.runtime.devices import use_threads
from tiller.data import load_dataset
from tiller.envs import play_episodes
from tiller.runs import Run, load_policy
from tiller.runs.run import RunSource
from tiller.training import train

ENV = "Pendulum-v1"
LOG = Path(__file__).with_name("pendulum.h5")

# The best logged return comes from a start near the top. From other starts, a target that fell with the rewards would
# soon ask for a positive return, which no episode has.
_AGENT = DTConfig(
    width=32, layers=1, heads=4, context=3, dropout=0.0, learning_rate=1e-2, loss="l1", target_mode="constant"
)
_UPDATES = 2000
_EPISODES = 30
_SEED = 1000  # Past the seeds of the logged episodes.


@dataclass(frozen=True, kw_only=True)
class Demo:
    """The run, and three mean returns. The trained and the random policy play from the same starts."""

    run: Run
    policy_return: float
    log_return: float
    random_return: float


def demo(out: RunSource | None = None) -> Demo:
    """Train on a log of a noisy swing-up controller into the folder `out`, and score the result on Pendulum-v1."""
    data = load_dataset(LOG)
    run = train(_AGENT, data=data, env=ENV, updates=_UPDATES, out=out, eval_episodes=0, threads=1)
    with use_threads(1):
        returns = play_episodes(load_policy(run), ENV, _EPISODES, _SEED)
    return Demo(
        run=run,
        policy_return=float(np.mean(returns)),
        log_return=float(data.returns.mean()),
        random_return=_random_return(),
    )


def _random_return() -> float:
    total = 0.0
    with gym.make(ENV) as env:
        env.action_space.seed(_SEED)
        for episode in range(_EPISODES):
            env.reset(seed=_SEED + episode)
            terminated = truncated = False
            while not (terminated or truncated):
                _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
                total += float(reward)
    return total / _EPISODES
