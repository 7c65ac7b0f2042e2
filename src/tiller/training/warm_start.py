"""Starting from the tensors of an earlier run."""

from tiller.core import Agent, AgentConfig, TillerError
from tiller.optim.discovery import restart_schedules
from tiller.runs.run import RunSource, open_checkpoint


class WarmStart:
    """A run's newest checkpoint: its networks, scalers and optimisers carry over, and its schedules start again."""

    def __init__(self, run: RunSource) -> None:
        self._checkpoint = open_checkpoint(run, "agent")
        self.manifest = self._checkpoint.manifest

    def load_into(self, agent: Agent, config: AgentConfig) -> None:
        # These went into buffers, so loading would quietly undo a change.
        for name in getattr(config, "stored_settings", ()):
            if getattr(config, name) != (earlier := self.manifest["settings"].get(name, getattr(config, name))):
                raise TillerError(f"{name} cannot change under --init: the earlier run learned with {earlier}.")
        try:
            agent.load_state_dict(self._checkpoint.tensors("agent"))
        except (TillerError, RuntimeError) as error:
            cause = str(error)[:300]
            raise TillerError(f"{self._checkpoint.path} does not fit these settings or encoder. {cause}") from None
        restart_schedules(agent)
