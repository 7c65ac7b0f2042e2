"""robomimic's HDF5 files, which have a group data/demo_N for each episode."""

from collections import defaultdict
from typing import Any

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.messages import listed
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
    if missing := [name for name in ("obs", *_PER_STEP) if name not in demos[0]]:
        raise TillerError(f"{context.source} lacks '{missing[0]}'. Make it with robomimic's dataset_states_to_obs.py.")
    keys, groups = sorted(demos[0]["obs"]), [name for name in ("obs", "next_obs") if name in demos[0]]
    limits.require_few_columns(len(keys), context.source)
    paths = [*_PER_STEP, *(f"{group}/{key}" for group in groups for key in keys)]
    grown = defaultdict[str, GrowableArray](lambda: GrowableArray(context.allocator))
    shapes, lengths, declared = dict[str, tuple[int, ...]](), [], 0
    for demo in demos:
        arrays, source = {path: demo[path] for path in paths}, f"{context.source}, {demo.name}"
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
    locate, dones = EpisodeRows(ends := np.cumsum(lengths)), as_flags(held["dones"], "dones", context.source)
    terminated, last = locate.flags(dones[ends - 1])
    if early := int((dones & ~last).sum()):
        context.notes.append(f"'dones' is set at {early:,} steps before their demonstration ends. Those are ignored.")
    unused = [*(name for name in root if name != "data"), *(name for name in demos[0] if name not in {*paths, *groups})]
    if unused:
        context.notes.append(f"These are not used: {listed(unused)}.")

    def observations(group: str) -> dict[str, Array] | None:
        return {key: held[f"{group}/{key}"] for key in keys} if group in groups else None

    return StepArrays(
        observations=observations("obs"),
        next_observations=observations("next_obs"),
        actions=held["actions"],
        rewards=held["rewards"],
        terminated=terminated,
        truncated=last,
        locate=locate,
        lone_flag="dones",
    )
