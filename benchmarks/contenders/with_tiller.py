"""Tiller, timed through `train`: sampling, collecting, logging and a checkpoint are all included."""

import functools
import tempfile
from typing import Any

import torch

import tiller
from contenders import WARM_UP, acting, calls, logged
from tiller import agents
from tiller.core import Replay, TransitionSampling, WindowSampling


@functools.cache
def dataset() -> tiller.Dataset:
    return tiller.data.from_steps(*logged().values())


def train(config: Any, **options: Any) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as out:
        quiet = {"checkpoint_every": 10**9, "eval_episodes": 0, "progress": False, "preset": "none"}
        return tiller.train(config, out=out, threads=torch.get_num_threads(), **quiet, **options).metrics


def training(config: Any, env: str | None, budget: int, engine: str = "native") -> float:
    source = {"env": env, "env_steps": budget} if env else {"data": dataset(), "updates": budget, "held_out": 0}
    middle, *_, last = (row for row in train(config, engine=engine, **source) if 2 * row["step"] >= budget)
    return (last["seconds"] - middle["seconds"]) / (last["step"] - middle["step"])


_REPLAY = Replay(warmup_steps=WARM_UP)
iql = functools.partial(training, agents.IQLConfig(), None)
small_iql = functools.partial(training, agents.IQLConfig(hidden=(64, 64)), None)
td3bc = functools.partial(training, agents.TD3BCConfig(), None)
cql = functools.partial(training, agents.CQLConfig(samples=10), None)
dt = functools.partial(training, agents.DTConfig(), None)
sac = functools.partial(training, agents.SACConfig(replay=_REPLAY), "Hopper-v5")
small_sac = functools.partial(
    training, agents.SACConfig(hidden=(64, 64), batch_size=100, replay=_REPLAY), "Pendulum-v1"
)
ppo = functools.partial(training, agents.PPOConfig(), "CartPole-v1")


def dt_action(budget: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        full_context = agents.DTConfig(acting_context=20)  # As d3rlpy acts. The default is shorter.
        run = tiller.train(full_context, data=dataset(), updates=1, held_out=0, out=out, progress=False)
        return acting(tiller.Actor(tiller.load_policy(run)), budget)


def transitions(budget: int) -> float:
    return calls(tiller.data.make_sampler(dataset(), TransitionSampling(batch_size=256, gamma=0.99)).sample, budget)


def windows(budget: int) -> float:
    return calls(tiller.data.make_sampler(dataset(), WindowSampling(batch_size=64, length=20)).sample, budget)
