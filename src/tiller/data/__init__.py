"""The episode store, its samplers, and readers for logs."""

import importlib
from typing import TYPE_CHECKING, Any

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

_NEED_TORCH = ("sampling.replay_buffer", "sampling.offline")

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


def __getattr__(name: str) -> Any:
    # Reading a log needs no torch, so the samplers are loaded when they are first used.
    for module in _NEED_TORCH if name in __all__ else ():
        if name in (found := vars(importlib.import_module(f"{__name__}.{module}"))):
            return globals().setdefault(name, found[name])
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
