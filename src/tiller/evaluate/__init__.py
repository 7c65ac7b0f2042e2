"""Scoring trained policies, and recording their episodes."""

from tiller.evaluate.collecting import Collection, collect
from tiller.evaluate.imagining import Prediction, imagine
from tiller.evaluate.scoring import Evaluation, eval

__all__ = ["Collection", "Evaluation", "Prediction", "collect", "eval", "imagine"]
