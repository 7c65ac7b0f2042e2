"""Gymnasium environments, and policies acting in them."""

from tiller.envs.actor import Actor
from tiller.envs.episodes import play_episodes
from tiller.envs.making import spec_from_space, specs_from_env

__all__ = ["Actor", "play_episodes", "spec_from_space", "specs_from_env"]
