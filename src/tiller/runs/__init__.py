"""The stored form of a run: its folder, config, checkpoints, provenance and report."""

from tiller.runs._report import report
from tiller.runs.gains import LoopGains, pid_gains
from tiller.runs.run import Run, load_policy
from tiller.runs.source_archive import run_snapshot

__all__ = ["LoopGains", "Run", "load_policy", "pid_gains", "report", "run_snapshot"]
