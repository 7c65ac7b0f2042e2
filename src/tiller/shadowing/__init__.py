"""A policy beside a log that it did not control."""

from tiller.shadowing._shadow import shadow
from tiller.shadowing.results import ActionDifference, Comparison, GuardCounts, Moment, PlantCheck, Shadow

__all__ = ["ActionDifference", "Comparison", "GuardCounts", "Moment", "PlantCheck", "Shadow", "shadow"]
