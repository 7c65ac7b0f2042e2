"""Checks that logs fit an environment."""

import dataclasses

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Specs
from tiller.data.dataset import Dataset
from tiller.data.steps import conform, require_masks_fit, without_action_guess


def fit_to_specs(data: Dataset, specs: Specs, owner: str) -> Dataset:
    """`data` under the `specs` of `owner`, which win over guesses. The data supplies any missing action bound."""
    source = f"{data.source} does not fit {owner}"
    observations = conform(data.observations, specs.observation, "observations", source, data.source_rows)
    actions = conform(data.actions, specs.action, "actions", source, data.source_rows)
    require_masks_fit(data.action_masks, specs.action, source)
    action, warnings = specs.action, without_action_guess(data.warnings)
    if isinstance(action, Box):
        # Compared in float32, since a logged 0.7 lies just above a space's float32 bound of 0.7.
        logged, low, high = (values.astype(np.float32, copy=False) for values in (actions, action.low, action.high))
        outside = int(((logged < low) | (logged > high)).reshape(len(actions), -1).any(1).sum())
        if outside == data.steps:
            raise TillerError(f"{source}: every action lies outside its bounds, {action.low} to {action.high}.")
        if outside:
            warnings += (f"{outside:,} of {data.steps:,} actions lie outside the bounds of {owner}, and are clipped.",)
        low = np.where(np.isfinite(action.low), action.low, actions.min(0))
        high = np.where(np.isfinite(action.high), action.high, actions.max(0))
        action = Box(action.shape, low, high, action.dtype)
    specs = dataclasses.replace(specs, action=action)
    return dataclasses.replace(data, observations=observations, actions=actions, specs=specs, warnings=warnings)
