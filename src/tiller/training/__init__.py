"""The training loop, its phases and hooks, and the two ways into it."""

from tiller.training._resume import resume
from tiller.training._train import train
from tiller.training.hooks.callbacks import Event

__all__ = ["Event", "resume", "train"]
