"""Simulators fitted to logs."""

import gymnasium

from tiller.models._fit_model import fit_model
from tiller.models.model import Model, load_model, model_of
from tiller.models.predictions import Predictions
from tiller.models.results import Accuracy, ModelReport, Response
from tiller.simulation.config import ModelConfig

__all__ = [
    "Accuracy",
    "Model",
    "ModelConfig",
    "ModelReport",
    "Predictions",
    "Response",
    "fit_model",
    "load_model",
    "model_of",
]

gymnasium.register("TillerModel-v0", "tiller.models.model:stored_env")
