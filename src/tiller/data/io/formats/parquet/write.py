"""Writes a dataset as one Parquet table, with a row for each observation."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tiller.core.atomic import atomic_output
from tiller.core.specs import Discrete
from tiller.core.trees import Array, Tree, flatten_dotted
from tiller.data.dataset import Dataset
from tiller.data.io.buffers import chunk_slices
from tiller.data.spec_matching import record_specs


def write_parquet(path: Path, data: Dataset) -> None:
    metadata = {"tiller": json.dumps(record_specs(data))}
    batches = (_rows(data, span) for span in chunk_slices(*flatten_dotted(data.observations).values()))
    first = next(batches)
    with (
        atomic_output(path) as partial,
        pa.OSFile(str(partial), "w") as file,
        pq.ParquetWriter(file, first.schema.with_metadata(metadata), compression="zstd") as writer,
    ):
        writer.write_batch(first)
        for batch in batches:
            writer.write_batch(batch)


def _rows(data: Dataset, span: slice) -> Any:
    """The row of an episode's final observation has no action and no reward."""
    rows = np.arange(span.start, span.stop)
    episode = np.searchsorted(data.observation_starts, rows, side="right") - 1
    time, length = rows - data.observation_starts[episode], data.lengths[episode]
    closing, last = time == length, time == length - 1
    step = data.starts[episode] + time - closing
    actions, spec = _lists(data.actions[step]), data.specs.action
    if isinstance(spec, Discrete) and spec.labels:
        worded = any(isinstance(label, str) for label in spec.labels)
        actions = pa.array(list(map(str, spec.labels)) if worded else spec.labels).take(data.actions[step] - spec.start)
    columns = {
        "episode": episode,
        "step": time,
        "observation": _struct(data.observations, span),
        "action": actions.take(pa.array(np.arange(len(rows)), mask=closing)),
        "reward": pa.array(data.rewards[step], mask=closing),
        "terminated": last & data.terminated[episode],
        "truncated": last & ~data.terminated[episode],
    }
    if not data.has_rewards:
        del columns["reward"]
    if data.action_masks is not None:
        columns["action_mask"] = _lists(data.action_masks[span])
    return pa.record_batch(columns)


def _struct(tree: Tree, span: slice) -> Any:
    if isinstance(tree, Mapping):
        return pa.StructArray.from_arrays([_struct(part, span) for part in tree.values()], list(tree))
    return _lists(tree[span])


def _lists(values: Array) -> Any:
    """Plain lists, since not every reader takes a null among lists of a fixed size."""
    array = pa.array(values.reshape(-1))
    for size in reversed(values.shape[1:]):
        array = pa.ListArray.from_arrays(np.arange(0, len(array) + 1, size, dtype=np.int32), array)
    return array
