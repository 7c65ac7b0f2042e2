"""The range of the readings that a run's policy learned from, which its guards keep it to."""

from collections.abc import Mapping
from typing import Any, cast

import torch

from tiller.core import Policy
from tiller.nn import ObservationScaler
from tiller.tasks.guards import Coverage

_DEVIATIONS = 3.5  # With the guards' margin, a reading may then lie about five deviations from its mean.


def recorded_coverage(manifest: Mapping[str, Any], policy: Policy) -> Coverage:
    """A run that had no logs, or is older than this record, has only the mean and deviation in its policy's scaler."""
    if manifest.get("coverage"):
        return manifest["coverage"]
    modules, coverage = cast(torch.nn.Module, policy).modules(), {}
    scaler = next((each for each in modules if isinstance(each, ObservationScaler)), None)
    for path, leaf in zip(scaler.paths, scaler.leaves, strict=True) if scaler else ():
        centre, spread = (getattr(leaf, name, None) for name in ("centre", "spread"))
        if centre is not None and spread is not None and (centre.any() or (spread != 1).any()):
            low, high = centre - _DEVIATIONS * spread, centre + _DEVIATIONS * spread
            coverage[path] = {"low": low.flatten().tolist(), "high": high.flatten().tolist()}
    return coverage
