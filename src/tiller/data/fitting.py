"""Checks that logs fit an environment."""

import dataclasses

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Specs
from tiller.data.dataset import Dataset
from tiller.data.steps import conform


def fit_to_specs(data: Dataset, specs: Specs, owner: str) -> Dataset:
    """`data` under the `specs` of `owner`, which win over guesses. The data supplies any missing action bound."""
    source = f"{data.source} does not fit {owner}"
    observations = conform(data.observations, specs.observation, "observations", source)
    actions = conform(data.actions, specs.action, "actions", source)
    action, warnings = specs.action, data.warnings
    if isinstance(action, Box):
        if outside := int(((actions < action.low) | (actions > action.high)).reshape(len(actions), -1).any(1).sum()):
            warnings += (f"{outside:,} of {data.steps:,} actions lie outside the bounds of {owner}, and are clipped.",)
        if data.actions.dtype.kind == "f" and outside == data.steps:
            raise TillerError(f"{source}: every action lies outside its bounds, {action.low} to {action.high}.")
        low = np.where(np.isfinite(action.low), action.low, actions.min(0))
        high = np.where(np.isfinite(action.high), action.high, actions.max(0))
        action = Box(action.shape, low, high, action.dtype)
    specs = dataclasses.replace(specs, action=action)
    return dataclasses.replace(data, observations=observations, actions=actions, specs=specs, warnings=warnings)
