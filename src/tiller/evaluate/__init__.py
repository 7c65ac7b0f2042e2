"""Scoring trained policies, and recording their episodes."""

from tiller.evaluate._collect import Collection, collect
from tiller.evaluate.open_loop import Prediction, imagine
from tiller.evaluate.score import Evaluation, eval

__all__ = ["Collection", "Evaluation", "Prediction", "collect", "eval", "imagine"]
