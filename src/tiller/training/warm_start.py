"""Starting from the tensors of an earlier run."""

import numpy as np

from tiller.core import Agent, AgentConfig, Box, Specs, TillerError
from tiller.data import Columns
from tiller.optim.discovery import restart_schedules
from tiller.runs import Run
from tiller.runs.run import RunSource, open_checkpoint


class WarmStart:
    """A run's newest checkpoint: its networks, scalers and optimisers carry over, and its schedules start again."""

    def __init__(self, run: RunSource) -> None:
        self._run, self._checkpoint = Run(run), open_checkpoint(run, "agent")
        self.manifest = self._checkpoint.manifest

    def require_same_bounds(self, columns: Columns, specs: Specs) -> None:
        """The bounds are a part of the policy, so new ones in `columns` could not take effect."""
        earlier = Columns(**self._run.config["columns"])
        for side in ("low", "high") if isinstance(specs.action, Box) else ():
            given, kept = getattr(columns, f"action_{side}"), np.ravel(getattr(specs.action, side))
            if given and given != getattr(earlier, f"action_{side}") and not np.allclose(given, kept):
                raise TillerError(
                    f"--columns.action-{side} cannot change under --init, since the earlier policy acts within bounds"
                    f" of its own: {side} is {kept}. Leave the flag out, or train a new run without --init."
                )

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
