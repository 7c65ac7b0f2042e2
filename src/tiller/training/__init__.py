"""The one loop, its phases, and run folders."""

from tiller.training.recorder import Event
from tiller.training.reports import report
from tiller.training.resuming import resume
from tiller.training.run import Run, load_policy
from tiller.training.snapshots import run_snapshot
from tiller.training.start import train

__all__ = ["Event", "Run", "load_policy", "report", "resume", "run_snapshot", "train"]
