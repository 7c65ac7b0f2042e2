"""Tiller, timed through `train`: sampling, collecting, logging and a checkpoint are all included."""

import functools
import tempfile
from typing import Any
from unittest import mock

import torch

import tiller
from contenders import ROLLOUT, WARM_UP, Timer, acting, calls, logged
from tiller import agents
from tiller.core import Replay, TransitionSampling, WindowSampling


@functools.cache
def dataset() -> tiller.Dataset:
    return tiller.data.from_steps(*logged().values())


def train(config: Any, **options: Any) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as out:
        quiet = {"checkpoint_every": 10**9, "eval_episodes": 0, "progress": False, "preset": "none"}
        return tiller.train(config, out=out, threads=torch.get_num_threads(), **quiet, **options).metrics


def training(config: Any, precision: Any, *, updates: int = 0, **online: Any) -> Timer:
    """The precision "plain" takes the kernel away, and so leaves the layers to torch's own autograd."""

    def seconds() -> float:
        budget = online or {"data": dataset(), "updates": updates, "held_out": 0}
        kernel = None if precision == "plain" else tiller.nn.choose_kernel(precision)
        with mock.patch.object(tiller.nn, "choose_kernel", return_value=kernel):
            first, *_, last = (row for row in train(config, **budget) if row["updates"])
        return (last["seconds"] - first["seconds"]) / (last["step"] - first["step"])

    return seconds


iql = functools.partial(training, agents.IQLConfig(), updates=200)
td3bc = functools.partial(training, agents.TD3BCConfig(), updates=200)
cql = functools.partial(training, agents.CQLConfig(samples=10), updates=20)
dt = functools.partial(training, agents.DTConfig(), updates=10)
sac = functools.partial(
    training, agents.SACConfig(replay=Replay(warmup_steps=WARM_UP)), env="Hopper-v5", env_steps=WARM_UP + 200
)
ppo = functools.partial(training, agents.PPOConfig(), env="CartPole-v1", env_steps=8 * ROLLOUT)


def dt_action() -> Timer:
    with tempfile.TemporaryDirectory() as out:
        full_context = agents.DTConfig(acting_context=20)  # As d3rlpy acts. The default is shorter.
        run = tiller.train(full_context, data=dataset(), updates=1, held_out=0, out=out, progress=False)
        return acting(tiller.Actor(tiller.load_policy(run)))


def transitions() -> Timer:
    return calls(tiller.data.make_sampler(dataset(), TransitionSampling(batch_size=256, gamma=0.99)).sample, 2000)


def windows() -> Timer:
    return calls(tiller.data.make_sampler(dataset(), WindowSampling(batch_size=64, length=20)).sample, 2000)
