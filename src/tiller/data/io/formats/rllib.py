"""What is particular to RLlib's logs: batches of steps, and packed columns."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import lz4.frame
import numpy as np

from tiller.core.errors import TillerError
from tiller.data.io import limits
from tiller.data.io.formats.safe_pickle import load_plain

_PACKED = "BCJNG"  # How base64 spells the first bytes of an LZ4 frame.
_BLOCK_BYTES = 2**20


def is_batch(record: Mapping[str, Any]) -> bool:
    return record.get("type") in ("SampleBatch", "MultiAgentBatch")


def batch_columns(batch: Mapping[str, Any], place: str) -> dict[str, Any]:
    policies = batch.get("policy_batches", {"": batch})
    policies = list(policies.values()) if isinstance(policies, dict) else []
    if len(policies) == 1 and isinstance(policies[0], dict):
        columns = {name: unpack(each, place) if is_packed(each) else each for name, each in policies[0].items()}
        if len(np.unique(columns.get("agent_index", 0))) <= 1:
            return {name: each for name, each in columns.items() if isinstance(each, list | dict | np.ndarray)}
    raise TillerError(f"{place} holds the steps of several agents. A log must be that of one.")


def is_packed(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith(_PACKED)


def unpack(cell: str, place: str) -> Any:
    """The array in a packed cell: base64 of an LZ4 frame of a pickle."""
    decompressor, content = lz4.frame.LZ4FrameDecompressor(), io.BytesIO()
    try:
        content.write(decompressor.decompress(base64.b64decode(cell), _BLOCK_BYTES))
        while not (decompressor.eof or decompressor.needs_input):
            limits.require_small_cell(content.tell(), place)
            content.write(decompressor.decompress(b"", _BLOCK_BYTES))
    except TillerError:
        raise
    except (ValueError, RuntimeError) as error:
        raise TillerError(f"{place}: a packed column is damaged: {error}") from None
    content.seek(0)
    return load_plain(content, place)
