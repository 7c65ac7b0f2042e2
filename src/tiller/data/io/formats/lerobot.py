"""LeRobot's datasets, without their cameras: a table of frames under data/, which meta/info.json describes."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.data.columns import given_options
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import find_files
from tiller.data.io.table.chunk import Chunk
from tiller.data.io.table.column_roles import names_reward

_INFO, _EPISODE, _DONE = Path("meta", "info.json"), "episode_index", "next.done"
_USUAL_NAMES = {"next.reward": "reward", _DONE: "done", "next.truncated": "truncated"}


def is_lerobot(folder: Path) -> bool:
    return (folder / _INFO).is_file() and (folder / "data").is_dir()


def frame_files(folder: Path, context: ReadContext) -> list[Path]:
    try:
        features = json.loads((folder / _INFO).read_bytes())["features"]
        context.leave_out(f"the video {name}" for name in features if features[name]["dtype"] == "video")
    except (OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise TillerError(f"{folder / _INFO} does not list a LeRobot dataset's features: {error!r}") from None
    return find_files(folder / "data", context.notes)


def with_usual_names(chunks: Iterable[Chunk], context: ReadContext) -> Iterator[Chunk]:
    """The chunks of one file. Those of LeRobot lose their pictures, and their reward and flags get the usual names."""
    chunks = iter(chunks)
    if (first := next(chunks, None)) is None:
        return
    chunks, names = itertools.chain([first], chunks), [path[0] for path, _ in first.columns]
    if context.tags is not None or not {_EPISODE, "frame_index"} <= set(names):
        yield from chunks
        return
    # Whoever has had to name the reward has also chosen what the other columns are.
    is_chosen = any(names_reward(name, context.columns) for name in names)
    given = given_options(context.columns).values()
    renamed = {old: new for old, new in _USUAL_NAMES.items() if not (is_chosen or old in given or new in names)}
    pictures = [path[0] for path, _ in first.columns if path[1:] == ("bytes",)]
    context.leave_out(f"the picture {name}" for name in pictures)
    for chunk, following in itertools.pairwise(itertools.chain(chunks, [None])):
        assert chunk is not None
        columns = {path: cells for path, cells in chunk.columns if path[0] not in pictures}
        if _DONE in renamed and (_DONE,) in columns:
            columns[_DONE,] = _at_ends_only(columns[_DONE,], columns[_EPISODE,], following, context)
        named = [((renamed.get(path[0], path[0]), *path[1:]), cells) for path, cells in columns.items()]
        yield dataclasses.replace(chunk, columns=named)


def _at_ends_only(done: Any, ids: Any, following: Chunk | None, context: ReadContext) -> Any:
    """Some datasets set the flag on an episode's last two frames."""
    if not pa.types.is_boolean(done.type) or done.null_count or not len(done):
        return done
    flags, ids = done.to_numpy(zero_copy_only=False), ids.to_numpy(zero_copy_only=False)
    after = dict(following.columns)[_EPISODE,][:1].to_pylist() if following else []
    last = np.append(ids[1:] != ids[:-1], after != ids[-1:].tolist())
    if (flags & ~last).any():
        context.leave_out([f"{_DONE} before an episode's last frame"])
    return pa.array(flags & last)
