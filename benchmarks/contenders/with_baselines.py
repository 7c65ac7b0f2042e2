"""Stable-Baselines3 and SBX, its twin in JAX, timed through `learn` once they have warmed up."""

import importlib

from stable_baselines3.common.env_util import make_vec_env

from contenders import ROLLOUT, WARM_UP, Timer, calls


def sac(library: str) -> Timer:
    sizes = {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}
    model = importlib.import_module(library).SAC("MlpPolicy", "Hopper-v5", learning_starts=WARM_UP, **sizes)
    model.learn(WARM_UP)
    return calls(lambda: model.learn(25, reset_num_timesteps=False), 4, each=25)


def ppo(library: str) -> Timer:
    sizes = {"n_steps": 256, "n_epochs": 10, "batch_size": 256, "policy_kwargs": {"net_arch": [64, 64]}}
    model = importlib.import_module(library).PPO("MlpPolicy", make_vec_env("CartPole-v1", 8), **sizes)
    return calls(lambda: model.learn(ROLLOUT, reset_num_timesteps=False), 4, each=ROLLOUT)
