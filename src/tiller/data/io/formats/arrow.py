"""Arrow files, and the folders of them that Hugging Face's `datasets` saves, as imitation does with its rollouts."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tiller.core.errors import TillerError
from tiller.data.io import limits
from tiller.data.io.episodes import ReadContext
from tiller.data.io.files import File
from tiller.data.io.table.chunk import Chunk, make_columns

_STATE, _INFO = "state.json", "dataset_info.json"


def read_arrow(file: File, context: ReadContext) -> Iterator[Chunk]:
    """Either form of Arrow's IPC format: a file, which is also Feather 2, or a stream."""
    try:
        with pa.OSFile(str(file.path)) as stream:
            if stream.read_at(min(6, stream.size()), 0) == b"ARROW1":
                stream.seek(0)
                reader = pa.ipc.open_file(stream)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                stream.seek(0)
                batches = pa.ipc.open_stream(stream)
            size = 0
            for batch in batches:
                limits.require_credible(size := size + batch.nbytes, stream.size(), file.name)
                batch.validate(full=True)  # Unlike Parquet, the format holds offsets that nothing else checks.
                named = zip(batch.schema.names, batch.columns, strict=True)
                columns = [column for name, cells in named for column in make_columns({name: cells}, file.name)]
                yield Chunk(file=file.name, columns=columns)
    except (OSError, pa.ArrowException) as error:
        raise TillerError(f"{file.name} cannot be read as Arrow: {error}") from None


def is_saved_dataset(folder: Path) -> bool:
    return (folder / _STATE).is_file() and (folder / _INFO).is_file()


def saved_files(folder: Path, context: ReadContext) -> list[Path]:
    """The files that the dataset lists. Others may be caches, which repeat its rows."""
    try:
        names = [Path(each["filename"]).name for each in json.loads((folder / _STATE).read_bytes())["_data_files"]]
    except (OSError, KeyError, TypeError, ValueError, RecursionError) as error:
        raise TillerError(f"{folder / _STATE} does not list a dataset's files: {error!r}") from None
    context.leave_out(sorted({each.name for each in folder.iterdir()} - {*names, _STATE, _INFO}))
    return [folder / name for name in names]
