"""The episode store, its samplers, and readers for logs."""

from tiller.data.columns import Columns
from tiller.data.dataset import Dataset
from tiller.data.loading import Inspection, inspect, load_dataset
from tiller.data.replay import ReplaySampler
from tiller.data.ring import Ring
from tiller.data.samplers import TransitionSampler, WindowSampler, make_sampler
from tiller.data.steps import from_steps

__all__ = [
    "Columns",
    "Dataset",
    "Inspection",
    "ReplaySampler",
    "Ring",
    "TransitionSampler",
    "WindowSampler",
    "from_steps",
    "inspect",
    "load_dataset",
    "make_sampler",
]
