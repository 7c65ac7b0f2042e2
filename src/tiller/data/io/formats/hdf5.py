"""HDF5 logs: flat ones, as D4RL and d3rlpy 1.x write them, and d3rlpy 2.x's arrays for each episode."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.core.specs import Discrete
from tiller.core.trees import Tree, flatten_dotted
from tiller.data.action_spaces import ids_as_integers, logged_range
from tiller.data.columns import IN_ANY_FORMAT
from tiller.data.dataset import Dataset
from tiller.data.io import limits
from tiller.data.io.buffers import GrowableArray, Rows, chunk_slices, row_bytes
from tiller.data.io.episodes import EpisodeRows, ReadContext, StepArrays, split_into_episodes
from tiller.data.io.files import File
from tiller.data.io.formats.robomimic import demo_names, read_demos
from tiller.data.validation import as_flags, require_columns, require_finite

_REQUIRED = ("observations", "actions", "terminals")
_FLAGS = ("terminals", "timeouts", "episode_terminals")
_OF_D3RLPY = ("discrete_action", "version", "num_episodes", "columns")
"""These describe the file, and hold no steps."""
_SMALL_VALUES = 2**20


def read_hdf5(file: File, context: ReadContext) -> Dataset:
    try:
        with h5py.File(file.path, "r") as root:
            if demo_names(root):
                context.require_only((*IN_ANY_FORMAT, "episode_length", "observation"))
                return split_into_episodes(read_demos(root, context), context)
            context.require_only((*IN_ANY_FORMAT, "episode_length"))
            return (_read_episodes if "num_episodes" in root else _read_flat)(root, context)
    except TillerError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise TillerError(f"{file.name} cannot be read as HDF5: {error}") from None


def require_declared_size(arrays: Iterable[Any], root: h5py.File, context: ReadContext, before: int = 0) -> int:
    """Check the size that `arrays` declare, on top of `before` bytes, ahead of reading them. Returns the sum."""
    size = sum(len(each) * row_bytes(each) for each in arrays)
    limits.require_credible(before + size, root.id.get_filesize(), context.source)
    context.allocator.require(size)
    return before + size


def _read_flat(root: h5py.File, context: ReadContext) -> Dataset:
    source, notes = context.source, context.notes
    if missing := [name for name in _REQUIRED if name not in root]:
        raise TillerError(
            f"{source} lacks '{missing[0]}', so it is not a D4RL, d3rlpy or robomimic log. It holds: {listed(root)}."
        )
    arrays = {name: root[name] for name in (*_REQUIRED, "rewards", *_FLAGS, "next_observations") if name in root}
    context.leave_out(name for name in root if name not in (*arrays, *_OF_D3RLPY))
    arrays |= {name: _tree(arrays[name], source) for name in ("observations", "next_observations") if name in arrays}
    if groups := [name for name, node in arrays.items() if isinstance(node, h5py.Group)]:
        raise TillerError(f"{source}: {groups[0]} is a group, but must be one array.")
    leaves = {path: leaf for name in arrays for path, leaf in flatten_dotted(arrays[name], name).items()}
    require_columns(leaves, source)
    require_declared_size((leaf for path, leaf in leaves.items() if not path.startswith("next_")), root, context)

    flags = {name: as_flags(arrays[name], name, source) for name in _FLAGS if name in arrays}
    terminated = flags["terminals"]
    if "episode_terminals" in flags:
        # d3rlpy 1.x can set `terminals` a row early too, so only `episode_terminals` marks an end.
        if early := int((terminated & ~flags["episode_terminals"]).sum()):
            notes.append(f"'terminals' is set at {early:,} rows where no episode ends. Those flags are ignored.")
            terminated &= flags["episode_terminals"]
    elif not (arrays.keys() & {"timeouts", "next_observations"} or context.columns.episode_length):
        notes.append(
            "There is no 'timeouts' array, so episodes that a time limit ended may be joined to the next. Give the"
            " limit with --columns.episode-length."
        )
    steps = StepArrays(
        observations=arrays["observations"],
        actions=context.allocator.hold(arrays["actions"]),
        rewards=context.allocator.hold(arrays["rewards"]) if "rewards" in arrays else None,
        terminated=terminated,
        truncated=flags.get("episode_terminals", flags.get("timeouts", np.zeros_like(terminated))),
        next_observations=arrays.get("next_observations"),
        lone_flag="terminals" if len(flags) == 1 else "",
    )
    if "discrete_action" in root:  # This declares the kind of action, but neither their number nor their bounds.
        require_finite(steps.actions, "actions", source)
        discrete = np.any(root["discrete_action"])
        steps.action_spec = Discrete(max(int(steps.actions.max()), 0) + 1) if discrete else logged_range(steps.actions)
    return split_into_episodes(steps, context)


def _tree(node: Any, source: str, depth: int = 0) -> Tree:
    limits.require_shallow(depth, source)
    if not isinstance(node, h5py.Group):
        return node
    limits.require_few_columns(len(node), source)
    if not len(node):
        raise TillerError(f"{source}: the group {node.name} is empty.")
    return {key: _tree(node[key], source, depth + 1) for key in sorted(node)}


def _read_episodes(root: h5py.File, context: ReadContext) -> Dataset:
    """A tuple of observations becomes a dict with the keys "0", "1" and so on."""
    keys = list(itertools.takewhile(lambda key: f"observations_0_{key}" in root, map(str, itertools.count())))
    suffixes = {f"observations_{key}": f"_{key}" for key in keys} or {"observations": ""}
    grown, shapes = (
        defaultdict[str, GrowableArray](lambda: GrowableArray(context.allocator)),
        dict[str, tuple[int, ...]](),
    )
    lengths, terminated, declared = [], [], 0
    for number in range(int(root["num_episodes"][()])):
        source = f"{context.source}, episode {number}"
        arrays = {name: _fetch(root, f"observations_{number}{suffix}") for name, suffix in suffixes.items()}
        arrays |= {name: _fetch(root, f"{name}_{number}") for name in ("actions", "rewards")}
        require_columns(arrays, source)
        declared = require_declared_size(arrays.values(), root, context, declared)
        for name, values in arrays.items():
            if values.shape[1:] != shapes.setdefault(name, values.shape[1:]):
                raise TillerError(
                    f"{source}: {name} has rows of shape {values.shape[1:]}, not {shapes[name]} as before."
                )
            for block in (
                [values] if isinstance(values, np.ndarray) else (values[span] for span in chunk_slices(values))
            ):
                grown[name].append(block)
        lengths.append(len(arrays["actions"]))
        terminated.append(bool(np.any(_fetch(root, f"terminated_{number}"))))
    if not lengths:
        raise TillerError(f"{context.source} holds no episodes.")
    patterns = [f"observations_{{}}{suffix}" for suffix in suffixes.values()]
    patterns += ["actions_{}", "rewards_{}", "terminated_{}"]
    used = {pattern.format(number) for pattern in patterns for number in range(len(lengths))} | set(_OF_D3RLPY)
    if len(root) > len(used) - sum(name not in root for name in _OF_D3RLPY):  # Listing the names takes longer.
        context.leave_out(name for name in root if name not in used)
    held = {name: array.finish() for name, array in grown.items()}
    require_finite(held["actions"], "actions", context.source, locate := EpisodeRows(np.cumsum(lengths)))
    ended, last = locate.flags(terminated)
    steps = StepArrays(
        observations={key: held[f"observations_{key}"] for key in keys} or held["observations"],
        actions=ids_as_integers(held["actions"]),
        rewards=held["rewards"],
        terminated=ended,
        truncated=last,
        locate=locate,
    )
    return split_into_episodes(steps, context)


def _fetch(root: h5py.File, name: str) -> Rows:
    """A small array is read at once, by h5py's low-level calls. `root[name][()]` costs several times as much."""
    stored = h5py.h5d.open(root.id, name.encode())
    shape, (dtype, in_memory) = stored.shape, _types(stored.get_type().encode())
    if shape is None or math.prod(shape) > _SMALL_VALUES or dtype.kind not in "biuf":
        return h5py.Dataset(stored)
    stored.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(shape, dtype), in_memory)
    return values


@functools.lru_cache
def _types(encoded: bytes) -> tuple[np.dtype[Any], Any]:
    """A stored type as NumPy has it, and as HDF5 has that. Working them out anew is a third of a small read."""
    dtype = h5py.h5t.decode(encoded).dtype
    return dtype, h5py.h5t.py_create(dtype)
