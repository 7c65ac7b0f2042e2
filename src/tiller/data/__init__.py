"""The episode store, its samplers, and readers for logs."""

from typing import TYPE_CHECKING

from tiller._lazy import lazy_names
from tiller.data.columns import Columns
from tiller.data.dataset import Dataset
from tiller.data.drafting.draft import Draft, init
from tiller.data.inspection import Inspection, inspect
from tiller.data.io.convert import Conversion, convert
from tiller.data.io.episodes import from_steps
from tiller.data.io.load import load_dataset
from tiller.data.plant.summary import PlantSummary

if TYPE_CHECKING:
    from tiller.data.sampling.offline import TransitionSampler, WindowSampler, make_sampler
    from tiller.data.sampling.replay_buffer import ReplaySampler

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
__getattr__, __dir__ = lazy_names(__name__, "sampling.replay_buffer", "sampling.offline")
