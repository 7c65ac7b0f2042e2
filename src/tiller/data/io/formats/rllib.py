"""What is particular to RLlib's logs: batches of steps, packed columns, and recorded episodes."""

import base64
import io
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.data.io import limits
from tiller.data.io.episodes import ReadContext
from tiller.data.io.formats.safe_pickle import load_plain
from tiller.data.io.table.chunk import Chunk, make_columns

_PACKED = "BCJNG"  # How base64 spells the first bytes of an LZ4 frame.
_BLOCK_BYTES = 2**20
_RECORDED_COLUMNS = [[(("item",), kind)] for kind in (pa.binary(), pa.large_binary())]


def is_batch(record: Mapping[str, Any]) -> bool:
    return record.get("type") in ("SampleBatch", "MultiAgentBatch")


def batch_columns(batch: Mapping[str, Any], place: str, context: ReadContext) -> dict[str, Any]:
    policies = batch.get("policy_batches", {"": batch})
    policies = list(policies.values()) if isinstance(policies, dict) else []
    if len(policies) == 1 and isinstance(policies[0], dict):
        columns = {name: unpack(each, place) if is_packed(each) else each for name, each in policies[0].items()}
        if len(np.unique(columns.get("agent_index", 0))) <= 1:
            arrays = {name: each for name, each in columns.items() if isinstance(each, list | dict | np.ndarray)}
            context.leave_out(name for name in columns if name not in (*arrays, "type"))
            return arrays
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


def unpack_recording(chunks: Iterable[Chunk], context: ReadContext) -> Iterator[Chunk]:
    """By default, RLlib records one column, whose cells each hold an episode, or a piece of one, as MessagePack."""
    for chunk in chunks:
        if [(path, cells.type) for path, cells in chunk.columns] not in _RECORDED_COLUMNS:
            yield chunk
            continue
        for cell in chunk.columns[0][1]:
            try:
                episode = msgpack.unpackb(cell.as_py(), object_hook=_array, strict_map_key=False)
                steps = _recorded_steps(episode, context)
            except (ValueError, TypeError, KeyError, AttributeError, msgpack.UnpackException) as error:
                raise TillerError(f"{chunk.file}: 'item' is not RLlib's record of one agent: {error!r}") from None
            if steps["t"]:
                yield Chunk(file=chunk.file, columns=make_columns(steps, chunk.file))


def _recorded_steps(episode: Mapping[str, Any], context: ReadContext) -> dict[str, Any]:
    """A piece begins with `lookback` steps of the piece before it."""
    seen, actions, rewards = (
        list(episode[name]["data"][episode[name]["lookback"] :]) for name in ("observations", "actions", "rewards")
    )
    if not len(seen) - 1 == len(actions) == len(rewards):
        raise ValueError(f"there are {len(seen)} observations, {len(actions)} actions and {len(rewards)} rewards")
    context.leave_out(["infos", *(episode.get("extra_model_outputs") or ())])
    last = np.arange(len(actions)) == len(actions) - 1
    return {
        "eps_id": [episode["id_"]] * len(actions),
        "t": list(range(episode["t_started"], episode["t_started"] + len(actions))),
        "obs": seen[:-1],
        "new_obs": seen[1:],
        "actions": actions,
        "rewards": rewards,
        "terminateds": last & bool(episode["is_terminated"]),
        "truncateds": last & bool(episode["is_truncated"]),
    }


def _array(encoded: dict[Any, Any]) -> Any:
    """NumPy's values as msgpack-numpy encodes them. An array of objects is a pickle, which stays unread."""
    if b"nd" not in encoded or encoded.get(b"kind"):
        return encoded
    values = np.frombuffer(encoded[b"data"], encoded[b"type"])
    return values.reshape(encoded[b"shape"]) if encoded[b"nd"] else values.item()
