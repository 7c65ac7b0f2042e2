"""Gymnasium environments, and policies acting in them."""

from tiller.envs.actor import Actor
from tiller.envs.collector import Collector, make_vector_env
from tiller.envs.episodes import play_episodes
from tiller.envs.making import spec_from_space, specs_from_env
from tiller.envs.options import EnvOptions, with_options

__all__ = [
    "Actor",
    "Collector",
    "EnvOptions",
    "make_vector_env",
    "play_episodes",
    "spec_from_space",
    "specs_from_env",
    "with_options",
]
