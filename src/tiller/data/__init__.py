"""The episode store, its samplers, and readers for logs."""

from tiller.data.columns import Columns
from tiller.data.converting import Conversion, convert
from tiller.data.dataset import Dataset
from tiller.data.drafting.draft import Draft, init
from tiller.data.inspection import Inspection, inspect
from tiller.data.loading import load_dataset
from tiller.data.plant.summary import PlantSummary
from tiller.data.replay import ReplaySampler
from tiller.data.samplers import TransitionSampler, WindowSampler, make_sampler
from tiller.data.steps import from_steps

__all__ = [
    "Columns",
    "Conversion",
    "Dataset",
    "Draft",
    "Inspection",
    "PlantSummary",
    "ReplaySampler",
    "TransitionSampler",
    "WindowSampler",
    "convert",
    "from_steps",
    "init",
    "inspect",
    "load_dataset",
    "make_sampler",
]
