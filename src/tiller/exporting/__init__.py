"""A policy as one file that runs without Tiller."""

from tiller.exporting.writing import export

__all__ = ["export"]
