"""The one loop, its phases, and run folders."""

from tiller.training.run import Run, load_policy
from tiller.training.start import train

__all__ = ["Run", "load_policy", "train"]
