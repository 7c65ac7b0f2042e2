"""One player of a turn-based PettingZoo game, as a Gymnasium environment.

tiller train dqn --env examples.turns:tictactoe --env-steps 20000
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np


class OnePlayer(gym.Env[Any, Any]):
    """A step is one move of `player` and the replies to it. Without an `opponent`, these are random legal moves."""

    def __init__(self, game: Any, player: str, opponent: Callable[[Any], Any] | None = None) -> None:
        self.game, self.player, self.opponent = game, player, opponent or self._random_move
        self.observation_space, self.action_space = game.observation_space(player), game.action_space(player)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        while True:  # In some games, such as poker, a round can end before the player has moved.
            self.game.reset(seed=int(self.np_random.integers(2**31)))
            observation, _, terminated, truncated, info = self._await_turn()
            if not (terminated or truncated):
                return observation, info

    def step(self, action: Any) -> Any:
        self.game.step(action)
        return self._await_turn()

    def close(self) -> None:
        self.game.close()

    def _await_turn(self) -> Any:
        while self.game.agent_selection != self.player:
            observation, _, terminated, truncated, _ = self.game.last()
            self.game.step(None if terminated or truncated else self.opponent(observation))
        return self.game.last()  # Its reward is all that the player has earned since its last move.

    def _random_move(self, observation: Any) -> int:
        return int(self.np_random.choice(np.flatnonzero(observation["action_mask"])))


def tictactoe() -> OnePlayer:
    from pettingzoo.classic.tictactoe.tictactoe import env

    return OnePlayer(env(), "player_1")
