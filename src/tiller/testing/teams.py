"""The tiny problems, for a team."""

from typing import Any

import gymnasium as gym

from tiller.testing.problems import Actions, Problem


class Pair:
    """A PettingZoo parallel environment in which two members each play a problem of their own.

    Their episodes differ in length and in how they end, so one often leaves while the other plays on.
    """

    def __init__(self, problem: type[Problem], actions: Actions) -> None:
        self.problems = {f"member_{i}": problem(actions, online=True) for i in range(2)}
        self.possible_agents, self.agents = list(self.problems), list[str]()

    def observation_space(self, agent: str) -> gym.Space[Any]:
        return self.problems[agent].observation_space

    def action_space(self, agent: str) -> gym.Space[Any]:
        return self.problems[agent].action_space

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        self.agents = list(self.problems)
        seeds = (None, None) if seed is None else (2 * seed, 2 * seed + 1)
        starts = {name: self.problems[name].reset(seed=s) for name, s in zip(self.agents, seeds, strict=True)}
        return {name: start[0] for name, start in starts.items()}, {name: start[1] for name, start in starts.items()}

    def step(self, actions: dict[str, Any]) -> tuple[dict[str, Any], ...]:
        outcomes = {name: self.problems[name].step(actions[name]) for name in self.agents}
        self.agents = [name for name, (_, _, terminated, cut, _) in outcomes.items() if not (terminated or cut)]
        return tuple(dict(zip(outcomes, part, strict=True)) for part in zip(*outcomes.values(), strict=True))

    def close(self) -> None:
        """There is nothing to release."""
