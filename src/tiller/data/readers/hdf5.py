"""Flat HDF5 logs, as D4RL and d3rlpy 1.x write them."""

from pathlib import Path

import h5py
import numpy as np

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Discrete, Spec
from tiller.data.dataset import Array, Dataset
from tiller.data.steps import as_flags, from_steps

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations", "episode_terminals", "discrete_action")


def read_hdf5(path: Path) -> Dataset:
    try:
        with h5py.File(path, "r") as file:
            found = [name for name in _REQUIRED + _OPTIONAL if isinstance(file.get(name), h5py.Dataset)]
            if missing := [name for name in _REQUIRED if name not in found]:
                held = ", ".join(list(file)[:12])
                raise TillerError(
                    f"{path} lacks '{missing[0]}', so it is not a D4RL or d3rlpy 1.x log. It holds: {held}."
                )
            arrays = {name: np.asarray(file[name][()]) for name in found}
    except OSError as error:
        raise TillerError(f"{path} cannot be read as HDF5: {error}") from None

    terminated, truncated, warnings = arrays["terminals"], arrays.get("timeouts"), []
    if "episode_terminals" in arrays:
        truncated = as_flags(arrays["episode_terminals"], "episode_terminals", str(path))
        terminated = as_flags(terminated, "terminals", str(path))
        # d3rlpy 1.x can set `terminals` a row early too, so only `episode_terminals` marks an end.
        if terminated.shape == truncated.shape and (early := int((terminated & ~truncated).sum())):
            warnings.append(f"'terminals' is set at {early:,} rows where no episode ends. Those flags are ignored.")
            terminated &= truncated
    elif truncated is None:
        warnings.append("There is no 'timeouts' array, so episodes that a time limit ended may be joined to the next.")
    return from_steps(
        arrays["observations"],
        arrays["actions"],
        arrays["rewards"],
        terminated,
        truncated,
        next_observations=arrays.get("next_observations"),
        action_spec=_declared_action_spec(arrays),
        source=str(path),
        warnings=warnings,
    )


def _declared_action_spec(arrays: dict[str, Array]) -> Spec | None:
    actions = np.atleast_1d(arrays["actions"])
    # Broken actions are left for `from_steps` to name.
    if "discrete_action" not in arrays or not actions.size or not np.isfinite(actions).all():
        return None
    if arrays["discrete_action"]:
        return Discrete(int(actions.max()) + 1)
    return Box(actions.shape[1:], actions.min(0), actions.max(0))
