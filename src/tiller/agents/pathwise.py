"""A policy trained by gradients through a fitted model, on replayed logs (after Heess et al., 2015)."""

from tiller.agents._model_based import ModelBasedConfig, PathwiseLearner, model_setup, positions_in
from tiller.core import Box, Count, Setup, require_actions, settings
from tiller.nn.policies.pathwise import PathwisePolicy
from tiller.simulation.codecs import require_vectors


@settings
class PathwiseConfig(ModelBasedConfig):
    """A small network, trained by gradients through a model of the plant."""

    hidden: tuple[Count, ...] = (32, 32)
    """The width of each hidden layer of the policy."""

    def build(self, setup: Setup) -> PathwiseLearner:
        require_actions(setup.specs, "A gradient through a model", Box)
        require_vectors(setup.specs)
        setup = model_setup(setup)
        positions = positions_in(setup.task) if setup.task else None
        unlimited = [tag.max_move is None for tag in setup.task.actions.values()] if setup.task and positions else []
        return PathwiseLearner(self, setup, PathwisePolicy(setup, self.hidden, positions, unlimited))
