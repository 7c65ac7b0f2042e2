"""A first run that needs no data of your own."""

from tiller.demonstration.pendulum import Demo, demo

__all__ = ["Demo", "demo"]
