"""Minari datasets, stored as HDF5, Arrow or Parquet. Only a download needs the minari package."""

import contextlib
import dataclasses
import functools
import itertools
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pyarrow as pa

from tiller.core import Box, Discrete, Spec, Specs, TillerError
from tiller.core.messages import how_to_install
from tiller.core.trees import unflatten_dotted
from tiller.data.dataset import Dataset
from tiller.data.io.buffers import GrowableArray
from tiller.data.io.episodes import EpisodeRows, ReadContext, StepArrays, split_into_episodes
from tiller.data.io.formats.hdf5 import require_declared_size
from tiller.data.io.formats.minari.spaces import blocks, declared_action, spec_from_space, stored_actions, stored_leaves
from tiller.data.io.formats.minari.write import DATASET_ID, EPISODES, METADATA, REPEATED, datasets_root
from tiller.data.io.formats.parquet.read import open_parquet
from tiller.data.spec_matching import conform_to_specs, recorded_specs
from tiller.data.validation import as_flags, conform, require_finite

_EPISODE = re.compile(r"episode_\d+")
_PER_STEP = ("actions", "rewards", "terminations", "truncations")


@dataclasses.dataclass(frozen=True)
class _Episode:
    name: str
    columns: Mapping[str, Any]
    masks: Any
    steps: int
    closed: bool = True


def minari_folder(path: Path) -> Path | None:
    """The folder with the episodes, if `path` is a Minari dataset, its `data` folder or its HDF5 file."""
    for folder in [path.parent] if path.name == EPISODES else [path / "data", path]:
        if (folder / EPISODES).is_file() or ((folder / METADATA).is_file() and (folder / "0" / METADATA).is_file()):
            return folder
    return None


def is_minari_id(path: Path) -> bool:
    """A name below a folder that exists is a mistyped path, and is not looked for anywhere else."""
    return bool(DATASET_ID.fullmatch(path.as_posix())) and not Path(path.parts[0]).exists()


def fetch_minari(name: str) -> Path:
    """The folder of the dataset with this id, which is downloaded if it is not there yet."""
    if not (path := datasets_root() / name).exists():
        try:
            import minari

            with contextlib.redirect_stdout(sys.stderr):
                minari.download_dataset(name)
        except ImportError:
            raise TillerError(
                f"There is no file at {name}. Downloading it needs an extra. {how_to_install('minari')}"
            ) from None
        except Exception as error:  # Each of Minari's remotes raises errors of its own.
            raise TillerError(f"There is no file at {name}, and Minari could not download it: {error}") from None
    return path


def read_minari(folder: Path, context: ReadContext) -> Dataset:
    """Read a dataset under the spaces that it declares. Its `env_spec` names code, and is never used."""
    source = context.source
    try:
        with contextlib.ExitStack() as files:
            root: Any = (
                files.enter_context(h5py.File(folder / EPISODES, "r")) if (folder / EPISODES).is_file() else None
            )
            # Up to Minari 0.4.3, the metadata were attributes of the HDF5 file.
            described = root is None or (folder / METADATA).is_file()
            metadata = json.loads((folder / METADATA).read_bytes()) if described else dict(root.attrs)
            record = metadata.get("tiller")
            specs = recorded_specs(record) if record else _declared_specs(metadata, context)
            episodes = _arrow_episodes(folder, context) if root is None else _hdf5_episodes(root, specs, context)
            data = _read_episodes(episodes, specs, context)
            if data.episodes != (declared := metadata.get("total_episodes", data.episodes)):
                raise TillerError(f"{source} holds {data.episodes:,} episodes, but its metadata says {declared:,}.")
            data = conform_to_specs(data, specs, "its declared spaces")
            if not record:
                return data
            return dataclasses.replace(
                data, action_owner=record["action_owner"], has_rewards=record.get("has_rewards", True)
            )
    except TillerError:
        raise
    except (OSError, KeyError, TypeError, ValueError, AttributeError, RecursionError, pa.ArrowException) as error:
        raise TillerError(f"{source} cannot be read as a Minari dataset. {type(error).__name__}: {error}") from None


def _declared_specs(metadata: Mapping[str, Any], context: ReadContext) -> Specs:
    seen, taken = (json.loads(metadata[f"{part}_space"]) for part in ("observation", "action"))
    observation, declared = spec_from_space(seen, context.source, context.notes), declared_action(taken, context.source)
    # Flags alone stay numbers from 0 to 1, which every offline agent takes. They are rounded when the policy acts.
    action = declared.values if declared.kind in ("Box", "MultiBinary") and declared.values else declared.spec
    return Specs(observation=observation, action=action, declared_action=None if declared.is_plain else declared)


def _stored_actions(specs: Specs) -> Spec:
    return stored_actions(specs.declared_action) if specs.declared_action else specs.action


def _hdf5_episodes(root: h5py.File, specs: Specs, context: ReadContext) -> Iterator[_Episode]:
    declared = 0
    context.leave_out(itertools.filterfalse(_EPISODE.fullmatch, root))
    for name in sorted(filter(_EPISODE.fullmatch, root), key=lambda name: int(name[8:])):
        group = root[name]
        _leave_out_extras(group, infos if isinstance(infos := group.get("infos"), h5py.Group) else (), context)
        columns = {name: group[name] for name in ("observations", *_PER_STEP)}
        leaves = [leaf for _, leaf, _ in stored_leaves(columns["observations"], specs.observation, "")]
        leaves += [leaf for _, leaf, _ in stored_leaves(columns["actions"], _stored_actions(specs), "")]
        declared = require_declared_size([*leaves, *map(columns.get, _PER_STEP[1:])], root, context, declared)
        yield _Episode(
            name, columns, group.get("infos/action_mask"), len(columns["rewards"]), REPEATED not in group.attrs
        )


def _arrow_episodes(folder: Path, context: ReadContext) -> Iterator[_Episode]:
    """Every column has a row for each observation, so the last row of the others is padding."""
    for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
        parts = sorted((folder / str(number)).glob("part-*"), key=lambda path: (len(path.name), path.name))
        table = pa.concat_tables(_read_part(path, context.source) for path in parts)
        columns = {name: table[name].combine_chunks() for name in ("observations", *_PER_STEP)}
        columns |= {name: columns[name][: len(table) - 1] for name in _PER_STEP}
        infos = table["infos"].combine_chunks() if "infos" in table.column_names else None
        _leave_out_extras(table.column_names, () if infos is None else infos.type.names, context)
        masks = infos.field("action_mask") if infos is not None and "action_mask" in infos.type.names else None
        yield _Episode(f"episode_{number}", columns, masks, len(table) - 1)


def _leave_out_extras(columns: Iterable[str], infos: Iterable[str], context: ReadContext) -> None:
    context.leave_out(name for name in columns if name not in ("observations", "infos", *_PER_STEP))
    context.leave_out(f"infos/{name}" for name in infos if name != "action_mask")


def _read_part(path: Path, source: str) -> Any:
    if path.suffix != ".parquet":
        return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    with open_parquet(path, source) as (table, _):
        return table.read(use_threads=False)


def _read_episodes(episodes: Iterator[_Episode], specs: Specs, context: ReadContext) -> Dataset:
    arrays = defaultdict[str, GrowableArray](lambda: GrowableArray(context.allocator))
    lengths, terminated, closed = list[int](), list[bool](), list[bool]()
    early = masked = 0

    def append(name: str, node: Any, spec: Spec, rows: int, source: str) -> None:
        first = 0
        for block in blocks(node, spec, rows):
            if block.dtype.kind not in "biuf":
                raise TillerError(f"{source}: {name} must hold numbers, not {block.dtype}.")
            require_finite(block, name, source, first=first)
            arrays[name].append(conform(block, spec, name, source, functools.partial(_row_after, first)))
            first += len(block)

    for episode in episodes:
        source, steps = f"{context.source}, {episode.name}", episode.steps
        seen = list(stored_leaves(episode.columns["observations"], specs.observation, "observations"))
        if episode.masks is not None and isinstance(specs.action, Discrete):
            seen.append(("action_mask", episode.masks, Box((specs.action.n,))))
            masked += 1
        elif episode.masks is not None:
            context.leave_out(["infos/action_mask"])
        if not steps:
            raise TillerError(f"{source} has no steps.")
        taken = list(stored_leaves(episode.columns["actions"], _stored_actions(specs), "actions"))
        wanted = [(name, node, steps + 1) for name, node, _ in seen] + [(name, node, steps) for name, node, _ in taken]
        for name, node, rows in wanted + [(name, episode.columns[name], steps) for name in _PER_STEP[1:]]:
            if len(node) != rows:
                raise TillerError(f"{source}: {name} has {len(node):,} rows; {steps:,} steps need {rows:,}.")
        for name, node, spec in seen:
            append(name, node, spec, steps + episode.closed, source)
        for name, node, spec in taken:
            append(name, node, spec, steps, source)
        append("rewards", episode.columns["rewards"], Box(()), steps, source)
        ended, cut = (as_flags(np.asarray(episode.columns[name]), name, source) for name in _PER_STEP[2:])
        early += int((ended | cut)[:-1].sum())
        lengths.append(steps)
        terminated.append(bool(ended[-1]))
        closed.append(episode.closed)
    if not lengths:
        raise TillerError(f"{context.source} holds no episodes.")
    if 0 < masked < len(lengths):
        raise TillerError(f"{context.source}: only {masked:,} of {len(lengths):,} episodes have an action_mask.")
    if early:
        context.notes.append(f"{early:,} end flags are set before their episode's last step, and are ignored.")

    held, locate = {name: array.finish() for name, array in arrays.items()}, EpisodeRows(np.cumsum(lengths))
    ended, last = locate.flags(terminated)
    actions = unflatten_dotted(_stored_actions(specs), held, "actions")
    if specs.declared_action:
        actions = specs.declared_action.flatten(actions).reshape(-1, *getattr(specs.action, "shape", ()))
    whole = StepArrays(
        observations=unflatten_dotted(specs.observation, held, "observations"),
        actions=actions,
        rewards=held["rewards"],
        terminated=ended,
        truncated=last,
        action_masks=held.get("action_mask"),
        closed=locate.flags(closed)[0],
        action_spec=specs.action,
        locate=locate,
    )
    return split_into_episodes(whole, context)


def _row_after(first: int, row: int) -> str:
    return f"row {first + row}"
