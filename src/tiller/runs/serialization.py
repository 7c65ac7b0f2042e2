"""The files of a run: versioned JSON, and checked safetensors."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tiller.core import TillerError
from tiller.core.atomic import write_atomic

FORMAT = 1


class DamagedError(TillerError):
    """A stored file is missing, or is not as it was written."""


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    write_atomic(path, encode_json(data))


def encode_json(data: Mapping[str, Any]) -> bytes:
    return json.dumps({"format": FORMAT, **data}, indent=2).encode() + b"\n"


def read_json(path: Path, *required: str) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
        version = int(data["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{path} is missing or damaged: {error}") from None
    if version > FORMAT:
        raise TillerError(f"{path} has format {version}, and this Tiller reads up to {FORMAT}. Upgrade Tiller.")
    if missing := [key for key in required if key not in data]:
        raise DamagedError(f"{path} is damaged: it lacks {', '.join(missing)}.")
    return data


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> int:
    """Returns the file's checksum."""
    # Copies, since safetensors refuses tensors that share memory.
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    content = safetensors.torch.save(copies)
    path.write_bytes(content)
    return zlib.crc32(content)


def read_checked(path: Path, checksum: int | None) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DamagedError(f"{path} is missing or damaged: {error.strerror}.") from None
    if zlib.crc32(content) != checksum:
        raise DamagedError(f"{path} is missing or damaged: its checksum has changed.")
    return content


def pack(state: Any) -> dict[str, Tensor]:
    """Dicts, lists, arrays, tensors and plain values as tensors alone. The one named "layout" is the rest, as JSON."""
    tensors: dict[str, Tensor] = {}

    def stow(value: Tensor | np.ndarray) -> dict[str, str]:
        name = str(len(tensors))
        tensors[name] = value if isinstance(value, Tensor) else torch.from_numpy(value.copy())
        return {"$tensor" if isinstance(value, Tensor) else "$array": name}

    layout = json.dumps(state, default=stow).encode()
    return tensors | {"layout": torch.frombuffer(bytearray(layout), dtype=torch.uint8)}


def unpack(tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `pack`. Tuples come back as lists."""

    def fetch(node: dict[str, Any]) -> Any:
        if "$tensor" in node:
            return tensors[node["$tensor"]].clone()
        return tensors[node["$array"]].numpy().copy() if "$array" in node else node

    return json.loads(tensors["layout"].numpy().tobytes(), object_hook=fetch)
