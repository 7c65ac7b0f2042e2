"""Many runs from one file, on local processes or on Ray."""

from tiller.sweeping.running import Standing, Sweep, sweep

__all__ = ["Standing", "Sweep", "sweep"]
