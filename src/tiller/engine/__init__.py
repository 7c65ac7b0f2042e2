"""Runs a function of tensors faster than by calling it: recorded once, then replayed as C or as a CUDA graph."""

from tiller.engine.choice import Engine, EngineName, replayed

__all__ = ["Engine", "EngineName", "replayed"]
