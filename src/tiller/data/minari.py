"""Minari's HDF5 datasets, read and written without the minari package."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import optree

from tiller.core import Box, Discrete, MultiDiscrete, Spec, Specs, TillerError, Tree
from tiller.data.dataset import Array, Dataset, named_columns
from tiller.data.fitting import fit_to_specs
from tiller.data.steps import as_flags, check_columns, require_masks_fit

_METADATA, _EPISODES = "metadata.json", "main_data.hdf5"
_VERSION = "0.5.4"  # It honours "jpeg_encoding", so images can be stored without loss.


@dataclass(frozen=True, kw_only=True)
class Episode:
    """T steps, with T + 1 observations and masks."""

    observations: Tree
    actions: Array
    rewards: Array
    terminated: bool
    action_masks: Array | None
    seed: int


def write_minari(path: Path, specs: Specs, episodes: Iterable[Episode], metadata: Mapping[str, Any]) -> None:
    """Write `episodes`, as they come, to a new or empty folder. It appears whole or not at all."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise TillerError(f"{path} is already in use, and nothing is overwritten. Choose another --to.")
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as scratch:
        folder, steps = Path(scratch, "dataset", "data"), 0
        folder.mkdir(parents=True)
        with h5py.File(folder / _EPISODES, "w", track_order=True) as file:
            for number, episode in enumerate(episodes):
                _write_episode(file.create_group(f"episode_{number}"), number, episode, specs)
                steps += len(episode.rewards)
            count = len(file)
        described = {
            "dataset_id": _dataset_id(path),
            "data_format": "hdf5",
            "minari_version": _VERSION,
            "jpeg_encoding": False,
            "total_episodes": count,
            "total_steps": steps,
            "dataset_size": round((folder / _EPISODES).stat().st_size / 1e6, 1),
            "observation_space": json.dumps(_space_from_spec(specs.observation)),
            "action_space": json.dumps(_space_from_spec(specs.action)),
        }
        (folder / _METADATA).write_text(json.dumps({**metadata, **described}))
        for name in (_EPISODES, _METADATA):
            with (folder / name).open("rb+") as written:
                os.fsync(written.fileno())
        folder.parent.rename(path)  # This fails if something has filled the folder in the meantime.


def _dataset_id(path: Path) -> str:
    """Minari expects a dataset's id to be its path under the datasets' root."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    return path.relative_to(root).as_posix() if root in path.parents else path.name


def _write_episode(group: h5py.Group, number: int, episode: Episode, specs: Specs) -> None:
    rewards = episode.rewards
    group.attrs.update(id=number, seed=episode.seed, total_steps=len(rewards))
    group.attrs.update({f"rewards_{name}": getattr(rewards, name)() for name in ("sum", "mean", "std", "min", "max")})
    _write_tree(group, "observations", episode.observations, specs.observation)
    _write_tree(group, "actions", episode.actions, specs.action)
    last = np.arange(len(rewards)) == len(rewards) - 1
    group.update(rewards=rewards, terminations=last & episode.terminated, truncations=last & (not episode.terminated))
    infos = group.create_group("infos")
    if episode.action_masks is not None:
        infos["action_mask"] = episode.action_masks.astype(np.int8)  # The type that Gymnasium's `sample` takes.


def _write_tree(group: h5py.Group, name: str, values: Tree, spec: Spec) -> None:
    if "/" in name:
        raise TillerError(f"The key '{name}' cannot be stored: HDF5 takes a slash to separate groups.")
    if isinstance(spec, Mapping):
        branch = group.create_group(name)
        for key in spec:
            _write_tree(branch, key, values[key], spec[key])
    else:
        group[name] = values.astype(spec.dtype if isinstance(spec, Box) else np.int64, copy=False)


def _space_from_spec(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, Mapping):
        return {"type": "Dict", "subspaces": {key: _space_from_spec(spec[key]) for key in spec}}
    if isinstance(spec, Discrete):
        return {"type": "Discrete", "dtype": "int64", "n": spec.n, "start": spec.start}
    if isinstance(spec, MultiDiscrete):
        return {"type": "MultiDiscrete", "dtype": "int64", "nvec": spec.sizes, "start": spec.starts}
    low, high = spec.low, spec.high
    if np.dtype(spec.dtype).kind in "iu":  # As a float, the largest int64 rounds up and out of range.
        low, high = (bound.clip(max=np.nextafter(2.0**63, 0)).astype(spec.dtype) for bound in (low, high))
    return {"type": "Box", "dtype": spec.dtype, "shape": spec.shape, "low": low.tolist(), "high": high.tolist()}


def _spec_from_space(space: Mapping[str, Any], path: Path) -> Spec:
    match space["type"]:
        case "Dict":
            return {key: _spec_from_space(part, path) for key, part in sorted(space["subspaces"].items())}
        case "Box":
            return Box(space["shape"], space["low"], space["high"], space["dtype"])
        case "Discrete":
            return Discrete(space["n"], space.get("start", 0))
        case "MultiDiscrete" if np.ndim(space["nvec"]) == 1:
            return MultiDiscrete(tuple(space["nvec"]), tuple(space.get("start", [0] * len(space["nvec"]))))
        case "MultiBinary":
            return Box(tuple(np.atleast_1d(space["n"])), 0, 1, "int8")
    raise TillerError(
        f"{path} has a {space['type']} space. Tiller handles Box, Discrete, flat MultiDiscrete and MultiBinary spaces,"
        " and Dicts of them."
    )


def minari_folder(path: Path) -> Path | None:
    """The folder with the metadata, if `path` is a Minari dataset, its `data` folder or its HDF5 file."""
    candidates = [path.parent] if path.name == _EPISODES else [path / "data", path]
    return next((folder for folder in candidates if (folder / _METADATA).is_file()), None)


def read_minari(path: Path) -> Dataset:
    """Read the dataset at `path`, under the spaces that it declares. Its `env_spec` names code, and is never used."""
    folder = minari_folder(path)
    if folder is None:
        raise TillerError(f"{path} is not a Minari dataset: it has no data/{_METADATA}.")
    try:
        metadata = json.loads((folder / _METADATA).read_bytes())
        if (kind := metadata["data_format"]) != "hdf5":
            raise TillerError(f"{path} is stored as {kind}, and Tiller reads only Minari's hdf5 format.")
        observation, action = (
            _spec_from_space(json.loads(metadata[f"{part}_space"]), path) for part in ("observation", "action")
        )
        if isinstance(action, Mapping):
            raise TillerError(f"{path} has a Dict of actions, which Tiller does not handle.")
        with h5py.File(folder / _EPISODES, "r") as file:
            names = sorted(filter(re.compile(r"episode_\d+").fullmatch, file), key=lambda name: int(name[8:]))
            if not names:
                raise TillerError(f"{path} holds no episodes.")
            if len(names) != (declared := metadata.get("total_episodes", len(names))):
                raise TillerError(f"{path} holds {len(names):,} episodes, but its metadata says {declared:,}.")
            data = _read_episodes([file[name] for name in names], Specs(observation=observation, action=action), path)
    except TillerError:
        raise
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise TillerError(f"{path} cannot be read as a Minari dataset. {type(error).__name__}: {error}") from None
    return fit_to_specs(data, data.specs, "its declared spaces")


def _read_episodes(groups: list[h5py.Group], specs: Specs, path: Path) -> Dataset:
    # Observations go straight into their final place, so that images are held once.
    rows = sum(len(group["rewards"]) + 1 for group in groups)
    observations: Tree = None
    actions, rewards, masks, terminated = [], [], [], []
    row = early = 0
    for group in groups:
        source = f"{path}, {group.name[1:]}"
        steps = {name: group[name][()] for name in ("rewards", "terminations", "truncations")}
        steps["actions"] = _read_tree(group["actions"], specs.action, source)
        check_columns(steps, source)
        seen, length = _read_tree(group["observations"], specs.observation, source), len(steps["rewards"])
        columns = named_columns("observations", seen)
        if isinstance(specs.action, Discrete) and (mask := _read_masks(group, seen)) is not None:
            columns["action_mask"] = mask
            masks.append(mask)
        for name, column in columns.items():
            if len(column) != length + 1:
                raise TillerError(f"{source}: {name} has {len(column):,} rows; {length:,} steps need {length + 1:,}.")
        check_columns(columns | {"actions": np.zeros(length + 1)}, source)
        if "action_mask" in columns:
            _require_legal(steps["actions"], columns["action_mask"], specs.action, source)

        if observations is None:
            observations = optree.tree_map(lambda leaf: np.empty((rows, *leaf.shape[1:]), leaf.dtype), seen)
        for name, column in named_columns("observations", observations).items():
            np.copyto(column[row : row + length + 1], columns[name], casting="same_kind")
        row += length + 1
        ended, cut = (as_flags(steps[name], name, source) for name in ("terminations", "truncations"))
        early += int((ended | cut)[:-1].sum())
        terminated.append(ended[-1])
        actions.append(steps["actions"])
        rewards.append(steps["rewards"].reshape(length))
    if 0 < len(masks) < len(groups):
        raise TillerError(f"{path}: only {len(masks):,} of {len(groups):,} episodes have an action_mask.")
    return Dataset(
        observations=observations,
        actions=np.concatenate(actions),
        rewards=np.concatenate(rewards),
        action_masks=np.concatenate(masks).astype(bool) if masks else None,
        lengths=np.array([len(each) for each in rewards]),
        terminated=np.array(terminated),
        has_final_observation=np.ones(len(groups), bool),
        specs=specs,
        source=str(path),
        warnings=(f"{early:,} end flags are set before their episode's last step, and are ignored.",) if early else (),
    )


def _read_tree(node: Any, spec: Spec, source: str) -> Tree:
    if isinstance(spec, Mapping):
        return {key: _read_tree(node[key], spec[key], source) for key in spec}
    # Older datasets are raw and say nothing, so the stored shape and the signature decide, not the metadata.
    is_picture = isinstance(spec, Box) and spec.dtype == "uint8" and len(spec.shape) >= 2
    if is_picture and node.ndim <= 2 and len(node) and bytes(node[0][:2]) == b"\xff\xd8":
        raise TillerError(
            f"{source}: the images are JPEG-encoded, which Tiller does not read. Record them with jpeg_encoding=False."
        )
    return node[()]


def _read_masks(group: h5py.Group, observations: Tree) -> Array | None:
    if "infos/action_mask" in group:
        return group["infos/action_mask"][()]
    if isinstance(observations, Mapping) and (masks := observations.get("action_mask")) is not None:
        return masks[:, -1] if masks.ndim == 3 else masks  # Stacked frames end with the newest.
    return None


def _require_legal(actions: Array, masks: Array, spec: Spec, source: str) -> None:
    require_masks_fit(masks, spec, source)
    assert isinstance(spec, Discrete)
    illegal = (masks[:-1] == 0) & (actions.reshape(-1, 1) == spec.start + np.arange(spec.n))
    if illegal.any():
        raise TillerError(f"{source}: the action at row {illegal.any(1).argmax()} is masked as illegal.")
