"""Writes Minari's HDF5 datasets, without the minari package."""

import json
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import optree

from tiller.core import Box, Discrete, MultiDiscrete, Spec, Specs, TillerError, Tree
from tiller.core.atomic import atomic_output
from tiller.core.declared_action import DeclaredAction
from tiller.core.trees import Array, map_tree
from tiller.data.dataset import Dataset
from tiller.data.io.buffers import chunk_slices
from tiller.data.io.formats.minari.guarded_file import GuardedFile

METADATA, EPISODES = "metadata.json", "main_data.hdf5"
DATASET_ID = re.compile(r"([-\w]+/)*[-\w]+-v\d+")
REPEATED = "final_observation_repeated"
"""An episode's attribute: the log had no final observation, and the one before stands in for it."""
_VERSION = "0.5.4"  # It honours "jpeg_encoding", so images can be stored without loss.


@dataclass(frozen=True, kw_only=True)
class Episode:
    """T steps, with T + 1 observations and masks, or T if the final ones were not logged."""

    observations: Tree
    actions: Array
    rewards: Array
    terminated: bool
    action_masks: Array | None
    seed: int | None = None


def write_minari(path: Path, specs: Specs, episodes: Iterable[Episode], metadata: Mapping[str, Any]) -> None:
    """Write `episodes`, as they come, to a new or empty folder. It appears whole or not at all."""
    declared = specs.declared_action
    name = _dataset_id(path)
    with atomic_output(path) as partial:
        folder, steps = partial / "data", 0
        folder.mkdir(parents=True)
        with GuardedFile(folder / EPISODES) as disk, h5py.File(disk, "w", track_order=True) as file:
            for number, episode in enumerate(episodes):
                _write_episode(file.create_group(f"episode_{number}"), number, episode, specs)
                steps += len(episode.rewards)
                disk.check()
            count = len(file)
        described = {
            "dataset_id": name,
            "data_format": "hdf5",
            "minari_version": _VERSION,
            "jpeg_encoding": False,
            "total_episodes": count,
            "total_steps": steps,
            "dataset_size": round((folder / EPISODES).stat().st_size / 1e6, 1),
            "observation_space": json.dumps(_space_from_spec(specs.observation)),
            "action_space": json.dumps(_declared_space(declared) if declared else _space_from_spec(specs.action)),
        }
        (folder / METADATA).write_text(json.dumps({**metadata, **described}))


def episodes_of(data: Dataset) -> Iterator[Episode]:
    for first, start, length, ended, closed in zip(
        data.observation_starts, data.starts, data.lengths, data.terminated, data.has_final_observation, strict=True
    ):
        seen, steps = slice(first, first + length + closed), slice(start, start + length)
        observations, masks = map_tree(operator.itemgetter(seen), (data.observations, data.action_masks))
        yield Episode(
            observations=observations,
            actions=data.actions[steps],
            rewards=data.rewards[steps],
            terminated=bool(ended),
            action_masks=masks,
        )


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()


def _dataset_id(path: Path) -> str:
    """Minari expects a dataset's id to be its path under the datasets' root."""
    path, root = path.resolve(), datasets_root()
    if root not in path.parents:
        return path.name
    name = path.relative_to(root).as_posix()
    if not DATASET_ID.fullmatch(name) or name.rfind("/") == 1:  # A namespace has two characters or more.
        raise TillerError(
            f"Minari would fail to list any dataset in {root} beside one named '{name}'. Use letters, digits, - and _,"
            " and end the name in a version, as in my-task/expert-v0."
        )
    return name


def _write_episode(group: h5py.Group, number: int, episode: Episode, specs: Specs) -> None:
    rewards, rows = episode.rewards, len(episode.rewards) + 1
    group.attrs.update(id=number, total_steps=len(rewards), **{} if episode.seed is None else {"seed": episode.seed})
    if len(optree.tree_leaves(episode.observations)[0]) < rows:
        group.attrs[REPEATED] = True
    group.attrs.update({f"rewards_{name}": getattr(rewards, name)() for name in ("sum", "mean", "std", "min", "max")})
    _write_tree(group, "observations", episode.observations, specs.observation, rows)
    if declared := specs.declared_action:
        _write_declared(group, "actions", declared.unflatten(episode.actions, rewards.shape), declared)
    else:
        _write_tree(group, "actions", episode.actions, specs.action, len(rewards))
    last = np.arange(len(rewards)) == len(rewards) - 1
    group.update(rewards=rewards, terminations=last & episode.terminated, truncations=last & (not episode.terminated))
    infos = group.create_group("infos")
    if episode.action_masks is not None:
        _write_tree(infos, "action_mask", episode.action_masks, Box((), dtype="int8"), rows)  # As `sample` takes it.


def _require_storable(name: str) -> None:
    if "/" in name:
        raise TillerError(f"The key '{name}' cannot be stored: HDF5 takes a slash to separate groups.")


def _write_declared(group: h5py.Group, name: str, actions: Tree, declared: DeclaredAction) -> None:
    _require_storable(name)
    if declared.values:
        group[name] = actions
        return
    branch, is_tuple = group.create_group(name), declared.kind == "Tuple"
    for key, part in declared.parts.items():
        _write_declared(branch, f"_index_{key}" if is_tuple else key, actions[int(key) if is_tuple else key], part)


def _declared_space(declared: DeclaredAction) -> dict[str, Any]:
    kind, box = declared.kind, declared.values
    if box is None:
        parts = {key: _declared_space(part) for key, part in declared.parts.items()}
        return {"type": kind, "subspaces": parts if kind == "Dict" else [parts[str(at)] for at in range(len(parts))]}
    if kind == "Box":
        return _space_from_spec(box)
    if kind == "MultiBinary":
        return {"type": kind, "n": box.shape[0] if len(box.shape) == 1 else box.shape}
    sizes, start = (box.high - box.low + 1).astype(int).tolist(), box.low.astype(int).tolist()
    return {"type": kind, "dtype": box.dtype, "n" if kind == "Discrete" else "nvec": sizes, "start": start}


def _write_tree(group: h5py.Group, name: str, values: Tree, spec: Spec, rows: int) -> None:
    _require_storable(name)
    if isinstance(spec, Mapping):
        branch = group.create_group(name)
        for key in spec:
            _write_tree(branch, key, values[key], spec[key], rows)
        return
    stored = group.create_dataset(name, (rows, *values.shape[1:]), spec.dtype if isinstance(spec, Box) else np.int64)
    for span in chunk_slices(values):
        stored[span] = values[span].astype(stored.dtype, copy=False)
    if len(values) < rows:
        stored[-1] = values[-1].astype(stored.dtype)


def _space_from_spec(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, Mapping):
        return {"type": "Dict", "subspaces": {key: _space_from_spec(spec[key]) for key in spec}}
    if isinstance(spec, Discrete):
        return {"type": "Discrete", "dtype": "int64", "n": spec.n, "start": spec.start}
    if isinstance(spec, MultiDiscrete):
        return {"type": "MultiDiscrete", "dtype": "int64", "nvec": spec.sizes, "start": spec.starts}
    low: Array = spec.low
    high: Array = spec.high
    if np.dtype(spec.dtype).kind != "f":
        least, most = (0, 1) if spec.dtype == "bool" else (np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max)
        most = min(most, 2**63 - 1024)  # As a float, the largest int64 rounds up and out of range.
        low, high = (bound.clip(least, most).astype(np.int64) for bound in (low, high))
    return {"type": "Box", "dtype": spec.dtype, "shape": spec.shape, "low": low.tolist(), "high": high.tolist()}
