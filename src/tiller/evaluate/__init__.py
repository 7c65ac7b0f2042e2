"""Scoring trained policies."""

from tiller.evaluate.scoring import Evaluation, eval

__all__ = ["Evaluation", "eval"]
