"""The best evaluation of a run, by which it keeps a checkpoint and may stop early."""

from dataclasses import dataclass
from typing import Any


@dataclass
class BestScore:
    """The best evaluation so far, and how many have followed it."""

    best: dict[str, Any] | None = None
    since: int = 0

    def enter(self, step: int, mean_return: float) -> bool:
        """Whether this is a new best."""
        improved = self.best is None or mean_return > self.best["mean_return"]
        self.since = 0 if improved else self.since + 1
        if improved:
            self.best = {"step": step, "mean_return": mean_return}
        return improved
