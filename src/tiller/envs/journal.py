"""An environment that keeps enough of its open episode to be rebuilt, since simulators cannot be saved."""

import copy
import signal
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
import optree

from tiller.envs.making import EnvSource, env_name, make_env
from tiller.envs.tracing import TracedErrors


class Journal(gym.Wrapper[Any, Any, Any, Any]):
    """Copy `index` of a vector environment. It seeds every episode, and notes the actions of the open one.

    It stands still once it has taken its `share` of a budget, since a vector environment steps all its copies.
    """

    @classmethod
    def make(cls, source: EnvSource, index: int, share: int | None, in_worker: bool) -> gym.Env[Any, Any]:
        if in_worker:  # A terminal sends Ctrl-C here too, and the checkpoint that follows needs this process.
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        env = TracedErrors(make_env(source), env_name(source))
        return env if share is None else cls(env, index, share)

    def __init__(self, env: gym.Env[Any, Any], index: int, share: int) -> None:
        super().__init__(env)
        self._index, self._left, self._seed, self._return = index, share, 0, 0.0
        self._first_seed = self._episodes = 0
        self._actions: list[Any] = []
        self._latest: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is None:
            self._episodes += 1
            seed = int(np.random.SeedSequence([self._first_seed, self._episodes]).generate_state(1)[0] >> 1)
        else:
            self._first_seed, self._episodes = seed, 0
        return self._begin(seed)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if not self._left:
            return self._latest, 0.0, False, False, {}
        self._left -= 1
        return self._take(action)

    def read_journal(self) -> dict[str, Any]:
        """What `replay_journal` needs, as arrays and plain values."""
        return {
            "seeds": [self._first_seed, self._episodes, self._seed],
            "steps": len(self._actions),
            "actions": optree.tree_map(lambda *taken: np.array(taken), *self._actions) if self._actions else None,
            "observation": optree.tree_map(np.array, self._latest),
            "return": self._return,
        }

    def replay_journal(self, journals: Sequence[dict[str, Any]], shares: Sequence[int]) -> bool:
        """Play this copy's open episode again. Returns whether it came to the same observation and return."""
        journal, self._left = journals[self._index], shares[self._index]
        self._first_seed, self._episodes, seed = journal["seeds"]
        self._begin(seed)
        for time in range(journal["steps"]):
            try:
                outcome = self._take(optree.tree_map(lambda taken, time=time: taken[time].copy(), journal["actions"]))
            except Exception:  # Once an episode has gone another way, its old actions may be illegal.
                return False
            if outcome[2] or outcome[3]:
                return False
        now, then = (optree.tree_leaves(each) for each in (self.read_journal()["observation"], journal["observation"]))
        return self._return == journal["return"] and all(map(np.array_equal, now, then))

    def _begin(self, seed: int) -> tuple[Any, dict[str, Any]]:
        self._seed, self._actions, self._return = seed, [], 0.0
        self._latest, info = self.env.reset(seed=seed)
        return self._latest, info

    def _take(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._actions.append(action.copy() if isinstance(action, np.ndarray | np.generic) else copy.deepcopy(action))
        outcome = self.env.step(action)
        self._latest = outcome[0]
        self._return += float(outcome[1])
        return outcome
