"""Checkpoints on disk: a JSON manifest beside safetensors files, written whole or not at all."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from tiller.core import TillerError

FORMAT = 1
_KEPT = 2


def write_synced(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_synced(path, json.dumps({"format": FORMAT, **data}, indent=2).encode() + b"\n")


def read_json(path: Path, *required: str) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
        version = int(data["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise TillerError(f"{path} is missing or damaged: {error}") from None
    if version > FORMAT:
        raise TillerError(f"{path} has format {version}, and this Tiller reads up to {FORMAT}. Upgrade Tiller.")
    if missing := [key for key in required if key not in data]:
        raise TillerError(f"{path} is damaged: it lacks {', '.join(missing)}.")
    return data


def list_checkpoints(folder: Path) -> list[Path]:
    """The complete checkpoints in a folder, oldest first."""
    return sorted((path for path in folder.glob("*") if path.name.isdecimal()), key=lambda path: int(path.name))


def save_checkpoint(
    folder: Path, step: int, manifest: Mapping[str, Any], parts: Mapping[str, Mapping[str, Tensor]]
) -> None:
    """Write each of `parts` as a safetensors file, then drop all but the newest checkpoints."""
    partial = folder / f".{step}.partial"
    partial.mkdir(parents=True)
    try:
        for name, tensors in parts.items():
            # Copies, since safetensors refuses tensors that share memory.
            copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
            write_synced(partial / f"{name}.safetensors", safetensors.torch.save(copies))
        write_json(partial / "manifest.json", manifest)
        partial.rename(folder / f"{step:09d}")
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    for old in list_checkpoints(folder)[:-_KEPT]:
        shutil.rmtree(old)


def read_tensors(checkpoint: Path, name: str) -> dict[str, Tensor]:
    path = checkpoint / f"{name}.safetensors"
    try:
        return safetensors.torch.load(path.read_bytes())
    except (OSError, safetensors.SafetensorError) as error:
        raise TillerError(f"{path} is missing or damaged: {error}") from None
