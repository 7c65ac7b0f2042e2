"""The one training loop."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from tiller.core import Batch, Update, execution_mode
from tiller.core.runtime.mode import Mode


class Phase(Protocol):
    """A stretch of a run with a budget of its own. It decides when to collect, and how many updates are due."""

    unit: str
    budget: int
    done: int
    mode: Mode

    @property
    def masked(self) -> bool:
        """Whether it has collected steps with masks of legal actions."""

    def advance(self) -> Iterable[Batch]:
        """Spend some of the budget, never more than is left, and give the batches that are now due."""

    def feed_back(self, update: Update) -> None:
        """Take note of what came of the last batch."""

    def report(self) -> dict[str, float]:
        """What the phase itself has measured since it was last asked."""

    def state_dict(self) -> dict[str, Any]:
        """All that it needs to carry on, but for the rows of a replay."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The inverse of `state_dict`."""


@dataclass(frozen=True)
class Hook:
    """Something to do each time a phase passes a multiple of its `interval`, and when it ends."""

    interval: Callable[[Phase], int]
    run: Callable[[Phase], None]


def run_phases(
    learn: Callable[[Batch], Update],
    phases: Iterable[Phase],
    record: Callable[[dict[str, Tensor]], None],
    hooks: Sequence[Hook],
    stopped: Callable[[], object],
) -> None:
    for phase in phases:
        while (before := phase.done) < phase.budget and not stopped():
            intervals = [hook.interval(phase) for hook in hooks]
            with execution_mode(phase.mode):
                for batch in phase.advance():
                    update = learn(batch)
                    phase.feed_back(update)
                    record(update.metrics)
            for hook, interval in zip(hooks, intervals, strict=True):
                if phase.done // interval > before // interval or phase.done == phase.budget:
                    hook.run(phase)
