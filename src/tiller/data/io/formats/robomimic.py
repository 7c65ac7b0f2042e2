"""robomimic's HDF5 files, which have a group data/demo_N for each episode."""

import fnmatch
from collections import defaultdict
from typing import Any

import numpy as np

from tiller.core.errors import TillerError, require_known
from tiller.core.trees import Array
from tiller.data.io import limits
from tiller.data.io.buffers import GrowableArray, chunk_slices, row_bytes
from tiller.data.io.episodes import EpisodeRows, ReadContext, StepArrays
from tiller.data.validation import as_flags, require_columns

_PER_STEP = ("actions", "rewards", "dones")


def demo_names(root: Any) -> list[str]:
    """In numeric order. A file of another kind has none."""
    group = root.get("data")
    names = [name for name in group if name[5:].isdecimal() and name[:5] == "demo_"] if hasattr(group, "keys") else []
    return sorted(names, key=lambda name: int(name[5:]))


def read_demos(root: Any, context: ReadContext) -> StepArrays:
    """An episode is a whole demonstration, and is terminated if its last step is done."""
    demos = [root["data"][name] for name in demo_names(root)]
    if missing := [name for name in ("obs", "actions") if name not in demos[0]]:
        raise TillerError(f"{context.source} lacks '{missing[0]}'. Make it with robomimic's dataset_states_to_obs.py.")
    keys, groups = _chosen_keys(demos[0]["obs"], context), [name for name in ("obs", "next_obs") if name in demos[0]]
    paths = [*(name for name in _PER_STEP if name in demos[0]), *(f"{group}/{key}" for group in groups for key in keys)]
    context.leave_out(name for name in root if name != "data")
    context.leave_out(sorted(set(root["data"]).difference(demo_names(root))))
    grown = defaultdict[str, GrowableArray](lambda: GrowableArray(context.allocator))
    shapes, lengths, declared = dict[str, tuple[int, ...]](), [], 0
    for demo in demos:
        source, names = f"{context.source}, {demo.name}", [name for name in demo if name not in groups]
        names += [f"{group}/{key}" for group in groups for key in demo.get(group, ())]
        if lacking := [path for path in paths if path not in names]:
            raise TillerError(f"{source} lacks '{lacking[0]}'.")
        context.leave_out(name for name in names if name not in paths)
        arrays = {path: demo[path] for path in paths}
        if nested := [path for path in paths if not hasattr(arrays[path], "shape")]:
            raise TillerError(f"{source}: {nested[0]} is a group. Choose other keys with --columns.observation.")
        require_columns(arrays, source)
        declared += sum(len(each) * row_bytes(each) for each in arrays.values())
        limits.require_credible(declared, root.id.get_filesize(), context.source)
        for path, values in arrays.items():
            if values.shape[1:] != shapes.setdefault(path, values.shape[1:]):
                raise TillerError(f"{source}: {path} has rows of shape {values.shape[1:]}, not {shapes[path]}.")
            for rows in chunk_slices(values):
                grown[path].append(values[rows])
        lengths.append(len(arrays["actions"]))

    held = {path: array.finish() for path, array in grown.items()}
    locate = EpisodeRows(ends := np.cumsum(lengths))
    dones = as_flags(held.get("dones", np.zeros(ends[-1], bool)), "dones", context.source)
    terminated, last = locate.flags(dones[ends - 1])
    if early := int((dones & ~last).sum()):
        context.notes.append(f"'dones' is set at {early:,} steps before their demonstration ends. Those are ignored.")

    def observations(group: str) -> dict[str, Array] | None:
        return {key: held[f"{group}/{key}"] for key in keys} if group in groups else None

    return StepArrays(
        observations=observations("obs"),
        next_observations=observations("next_obs"),
        actions=held["actions"],
        rewards=held.get("rewards"),
        terminated=terminated,
        truncated=last,
        locate=locate,
        lone_flag="dones",
    )


def _chosen_keys(group: Any, context: ReadContext) -> list[str]:
    """Every observation, or those that `Columns.observation` names."""
    limits.require_few_columns(len(group), context.source)
    if not (patterns := context.columns.observation):
        return sorted(group)
    for pattern in patterns:
        if not fnmatch.filter(group, pattern):
            require_known(pattern, list(group), f"an observation of {context.source}")
    return sorted({key for pattern in patterns for key in fnmatch.filter(group, pattern)})
