"""Stable-Baselines3 and SBX, its twin in JAX, timed through `learn`."""

import functools
import importlib

from stable_baselines3.common.env_util import make_vec_env

from contenders import WARM_UP, calls


def soft_actor_critic(env: str, width: int, batch: int, budget: int, library: str) -> float:
    sizes = {"batch_size": batch, "policy_kwargs": {"net_arch": [width, width]}}
    model = importlib.import_module(library).SAC("MlpPolicy", env, learning_starts=WARM_UP, **sizes)
    return calls(lambda: model.learn(budget // 2, reset_num_timesteps=False), budget, each=budget // 2)


sac = functools.partial(soft_actor_critic, "Hopper-v5", 256, 256)
small_sac = functools.partial(soft_actor_critic, "Pendulum-v1", 64, 100)


def ppo(budget: int, library: str) -> float:
    sizes = {"n_steps": 256, "n_epochs": 10, "batch_size": 256, "policy_kwargs": {"net_arch": [64, 64]}}
    model = importlib.import_module(library).PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), **sizes)
    return calls(lambda: model.learn(budget // 2, reset_num_timesteps=False), budget, each=budget // 2)
