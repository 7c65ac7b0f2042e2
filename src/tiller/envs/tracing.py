"""Says where an environment's own exception came from."""

import sysconfig
import traceback
from pathlib import Path
from typing import Any

import gymnasium as gym

_LIBRARIES = [str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib"))]


def raised_at(error: BaseException) -> str:
    """The innermost line of the user's own code that led to `error`, or else the innermost of all."""
    # Gymnasium raises a constructor's TypeError anew, so the line is in the first one's traceback.
    errors = filter(None, (error, error.__context__))
    frames = [frame for each in errors for frame in traceback.extract_tb(each.__traceback__)]
    in_files = [frame for frame in frames if not frame.filename.startswith("<")]
    own = [frame for frame in in_files if not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))]
    frame = (own or in_files)[-1]
    return f"{frame.filename}, line {frame.lineno}, in {frame.name}"


class TracedErrors(gym.Wrapper[Any, Any, Any, Any]):
    """Adds a note to whatever the environment raises. The exception keeps its type, so callers can still catch it."""

    def __init__(self, env: gym.Env[Any, Any], name: str) -> None:
        super().__init__(env)
        self._name, self._episode, self._steps = name, "an episode", 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._episode, self._steps = "an episode" if seed is None else f"the episode with seed {seed}", 0
        try:
            return self.env.reset(seed=seed, options=options)
        except Exception as error:
            self._explain(error, "the reset")
            raise

    def step(self, action: Any) -> Any:
        self._steps += 1
        try:
            return self.env.step(action)
        except Exception as error:
            self._explain(error, f"step {self._steps:,}")
            raise

    def _explain(self, error: Exception, moment: str) -> None:
        error.add_note(f"This came from {self._name}, at {moment} of {self._episode}: {raised_at(error)}.")
