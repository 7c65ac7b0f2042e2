"""`init`: draft a task file for a log."""

import os
from dataclasses import dataclass
from pathlib import Path

from tiller.core.atomic import atomic_output, require_new_path
from tiller.core.errors import TillerError
from tiller.data.columns import Columns
from tiller.data.io.load import DataSource, open_log


@dataclass(frozen=True, kw_only=True)
class Draft:
    """A task file that `init` wrote. It can be passed wherever the path of a task is taken."""

    path: str
    guesses: list[str]
    """What to check, as the file marks it."""
    warnings: list[str]

    def __fspath__(self) -> str:
        return self.path


def init(data: DataSource, *, to: str | os.PathLike[str] = "task.toml", columns: Columns | None = None) -> Draft:
    """Write a commented task for the log `data` to the new file `to`. Check its guesses before you train with it."""
    from tiller.data.drafting.roles import guess_roles
    from tiller.data.drafting.survey import survey
    from tiller.data.drafting.task_file import GUESS, TaskFile

    require_new_path(path := Path(to).expanduser())
    log, context = open_log(data, columns)
    found = survey(log, context)
    entries = guess_roles(found)
    if not {"measurements", "actions"} <= {entry.role for entry in entries}:
        raise TillerError(f"{context.source} needs two columns that change: one to measure, and one to set.")
    options = {key: value for key in ("timezone", "dates") if (value := getattr(context.columns, key))}
    text = TaskFile(found, entries).text(context.source, options)
    with atomic_output(path) as file:
        file.write_text(text, encoding="utf-8")
    guesses = [line.removeprefix(f"# {GUESS}: ") for line in text.splitlines() if line.startswith(f"# {GUESS}: ")]
    return Draft(path=str(path), guesses=guesses, warnings=list(dict.fromkeys(context.notes)))
