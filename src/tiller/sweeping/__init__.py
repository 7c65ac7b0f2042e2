"""Many runs from one file, on local processes or on Ray."""

from tiller.sweeping.running import Sweep, sweep

__all__ = ["Sweep", "sweep"]
