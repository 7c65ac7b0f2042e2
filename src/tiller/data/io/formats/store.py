"""Tiller's own store: a manifest and NumPy files, which are mapped into memory and read in place."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from tiller.core.atomic import atomic_output
from tiller.core.errors import TillerError
from tiller.core.specs import Spec, spec_leaves
from tiller.core.trees import Array, unflatten_dotted
from tiller.data.dataset import TASK_ARRAYS, Dataset
from tiller.data.plant.summary import PlantSummary
from tiller.data.spec_matching import record_specs, recorded_specs
from tiller.tasks.task import as_task

MANIFEST = "tiller-store.json"
_PER_EPISODE = ("lengths", "terminated", "has_final_observation")


def write_store(path: Path, data: Dataset) -> None:
    names = _file_names(data.specs.observation)
    manifest = record_specs(data) | {
        "arrays": {name: {"dtype": each.dtype.str, "shape": each.shape} for name, each in data.arrays.items()},
        "fingerprint": data.fingerprint,
        "parts": data.parts,
        "notes": data.notes,
    }
    if data.task and data.summary:
        manifest |= {"task": data.task.to_dict(), "summary": dataclasses.asdict(data.summary)}
    with atomic_output(path) as folder:
        folder.mkdir()
        for name, values in data.arrays.items():
            np.save(folder / f"{names.get(name, name)}.npy", values)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=1), encoding="utf-8")


def read_store(path: Path) -> Dataset:
    """The values were checked when the store was written, and are not read here."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        specs, listed = recorded_specs(manifest), manifest["arrays"]
        names = _file_names(specs.observation)
        others = ["actions", "rewards", *_PER_EPISODE, *listed.keys() & {"action_masks", *TASK_ARRAYS}]
        leaves = {name: _mapped(path, file, listed[name]) for name, file in names.items()}
        arrays = {name: _mapped(path, name, listed[name]) for name in others}
        data = Dataset(
            observations=unflatten_dotted(specs.observation, leaves, "observations"),
            **arrays,  # type: ignore[arg-type]
            specs=specs,
            source=str(path),
            action_owner=manifest["action_owner"],
            has_rewards=manifest.get("has_rewards", True),
            parts={part: tuple(columns) for part, columns in manifest["parts"].items()},
            notes=tuple(manifest["notes"]),
            task=as_task(manifest.get("task") and dict(manifest["task"])),
            summary=pydantic.TypeAdapter(PlantSummary | None).validate_python(manifest.get("summary")),
        )
        _require_consistent(data)
        vars(data)["fingerprint"] = manifest["fingerprint"]  # Hashing anew would read the whole store.
        return data
    except TillerError:
        raise
    except (OSError, EOFError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise TillerError(
            f"The store {path} is damaged. Convert the logs again. {type(error).__name__}: {error}"
        ) from None


def _file_names(observation: Spec) -> dict[str, str]:
    """Leaves are numbered, since a key may hold anything and a file's name may not."""
    paths = spec_leaves(observation)
    return {f"observations.{path}" if path else "observations": f"observations-{at}" for at, path in enumerate(paths)}


def _mapped(folder: Path, name: str, expected: Mapping[str, Any]) -> Array:
    values = np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
    if (values.dtype.str, list(values.shape)) != (expected["dtype"], expected["shape"]):
        raise ValueError(f"{name}.npy is not the array that the manifest describes")
    return values


def _require_consistent(data: Dataset) -> None:
    steps = int(data.lengths.sum())
    rows = dict.fromkeys(_PER_EPISODE, data.episodes) | dict.fromkeys(("actions", "rewards", *TASK_ARRAYS), steps)
    for name, values in data.arrays.items():
        if len(values) != rows.get(name, steps + data.has_final_observation.sum()) or data.lengths.min() < 1:
            raise ValueError(f"{name} does not fit the lengths of the episodes")
