"""How far a run has come, on standard error."""

import datetime
import time
from collections.abc import Iterable

from rich import progress
from rich.console import Console

from tiller.training.loop import Phase

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """A bar with the rate and the time left on a terminal, and plain lines anywhere else."""

    def __init__(self, shown: bool) -> None:
        self._console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, soft_wrap=True)
        self._bar = progress.Progress(
            progress.BarColumn(20),
            progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            auto_refresh=False,
            disable=not (shown and self._console.is_terminal),
        )
        self._task = self._bar.add_task("")
        self._started = self._drawn = time.monotonic()
        self._head_starts: dict[str, int] = {}

    def __enter__(self) -> "Progress":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def say(self, line: str) -> None:
        self._console.print(line)

    def begin(self, phases: Iterable[Phase]) -> None:
        """Leave what a resumed run had already done out of the rate."""
        self._head_starts, self._started = {phase.unit: phase.done for phase in phases}, time.monotonic()

    def show(self, phase: Phase) -> None:
        now, finished = time.monotonic(), phase.done == phase.budget
        if now - self._drawn < (_SECONDS_BETWEEN_LINES if self._bar.disable else 0.2) and not finished:
            return
        rate = (phase.done - self._head_starts.get(phase.unit, 0)) / max(now - self._started, 1e-9)
        left = datetime.timedelta(seconds=round((phase.budget - phase.done) / rate))
        line = f"{phase.done:,}/{phase.budget:,} {phase.unit}, {rate:,.1f} a second, {left} left"
        if self._bar.disable:
            self.say(line)
        else:
            self._bar.update(self._task, completed=phase.done, total=phase.budget, description=line, refresh=True)
        self._drawn = now
        if finished:
            self._started = now
