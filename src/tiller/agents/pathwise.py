"""A policy trained by gradients through a fitted model, on replayed logs (after Heess et al., 2015)."""

from tiller.agents._model_based import ModelBasedConfig, PathwiseLearner, model_setup, positions_in
from tiller.core import Box, Count, Setup, require_actions, settings
from tiller.nn.policies.pathwise import PathwisePolicy
from tiller.simulation.codecs import require_vectors
from tiller.tasks import Task

_USUAL_INPUTS = 50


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
        policy = PathwisePolicy(setup, self.hidden, positions, unlimited)
        if setup.task:
            _quieten_history(policy, setup.task)
        return PathwiseLearner(self, setup, policy)


def _quieten_history(policy: PathwisePolicy, task: Task) -> None:
    """Adam moves every weight alike, so hundreds of similar inputs would swamp the errors and throw the loops off."""
    spread, first = policy.get_buffer("scale_observation.leaves.0.spread"), len(task.observed)
    for others in (spread[:first], spread[first + len(task.setpoints) :]):
        others *= max(len(spread) // _USUAL_INPUTS, 1)
