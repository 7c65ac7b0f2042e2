"""Flat HDF5 logs, as D4RL and d3rlpy 1.x write them."""

from pathlib import Path

import h5py
import numpy as np

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Discrete, Spec
from tiller.data.dataset import Array, Dataset
from tiller.data.steps import action_guess, as_flags, check_columns, from_steps

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations", "episode_terminals", "discrete_action")
_FLAGS = ("terminals", "timeouts", "episode_terminals")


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

    source, discrete, warnings = str(path), arrays.pop("discrete_action", None), []
    # Checked here as well as in `from_steps`, so that a message uses the file's own names.
    arrays = {name: np.atleast_1d(values) for name, values in arrays.items()}
    check_columns(arrays, source)
    flags = {name: as_flags(arrays[name], name, source) for name in _FLAGS if name in arrays}
    terminated, truncated = flags["terminals"], flags.get("episode_terminals", flags.get("timeouts"))
    if "episode_terminals" in flags:
        # d3rlpy 1.x can set `terminals` a row early too, so only `episode_terminals` marks an end.
        if early := int((terminated & ~flags["episode_terminals"]).sum()):
            warnings.append(f"'terminals' is set at {early:,} rows where no episode ends. Those flags are ignored.")
            terminated &= flags["episode_terminals"]
    elif truncated is None and "next_observations" not in arrays:
        warnings.append("There is no 'timeouts' array, so episodes that a time limit ended may be joined to the next.")
    action_spec = None if discrete is None else _declared_action_spec(arrays["actions"], bool(discrete.any()))
    if isinstance(action_spec, Discrete):
        warnings.append(action_guess(action_spec))
    return from_steps(
        arrays["observations"],
        arrays["actions"],
        arrays["rewards"],
        terminated,
        truncated,
        next_observations=arrays.get("next_observations"),
        action_spec=action_spec,
        source=source,
        warnings=warnings,
    )


def _declared_action_spec(actions: Array, discrete: bool) -> Spec:
    """The file declares the kind of action, but neither how many there are nor their bounds."""
    if discrete:
        return Discrete(max(int(actions.max()), 0) + 1)
    return Box(actions.shape[1:] or (1,), actions.min(0), actions.max(0))
