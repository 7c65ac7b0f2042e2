"""Tiny environments whose best actions are known, and logs of random play in them."""

from typing import Any, ClassVar, Literal, TypeAlias

import gymnasium as gym
import numpy as np
import numpy.typing as npt

from tiller.data import Dataset, from_steps
from tiller.envs import spec_from_space

Actions: TypeAlias = Literal["continuous", "discrete"]
Observation: TypeAlias = npt.NDArray[np.float32]
Outcome: TypeAlias = tuple[Observation, float, bool, bool, dict[str, Any]]

_LOGGED_STEPS = 2000


class Problem(gym.Env[Observation, Any]):
    """An environment whose action sets a lever between 0 and 1.

    Neither action space overlaps a network's own range, so an agent that forgets to convert its actions is caught.
    """

    features: ClassVar[int]

    def __init__(self, actions: Actions, *, online: bool = False) -> None:
        self.online = online
        self.observation_space = gym.spaces.Box(-1, 1, (self.features,))
        self.discrete = actions == "discrete"
        self.action_space = gym.spaces.Discrete(3, start=5) if self.discrete else gym.spaces.Box(2, 6, (1,))
        self.observation: Observation = np.zeros(self.features, np.float32)

    def lever(self, action: Any) -> float:
        """Where `action` puts the lever."""
        given = np.asarray(action)
        low, high = (5, 7) if self.discrete else (2, 6)
        fits = given.shape == self.action_space.shape and (not self.discrete or given.dtype.kind in "iu")
        if not (fits and low <= given.item() <= high):
            raise AssertionError(
                f"The policy chose {action!r}, which is not in {self.action_space}."
                " `act` must answer in the environment's units: see tiller.nn.ActionScaler.inverse."
            )
        return (given.item() - low) / (high - low)

    def show(self, *values: float) -> Observation:
        self.observation = np.array(values, np.float32)
        return self.observation.copy()


class Signpost(Problem):
    """One step. The first feature, -1 or 1, points to the end of the lever that pays. The second is noise."""

    features = 2

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        return self.show(self.np_random.choice([-1, 1]), self.np_random.uniform(-1, 1)), {}

    def step(self, action: Any) -> Outcome:
        reward = float(self.observation[0]) * (2 * self.lever(action) - 1)
        return self.show(0, 0), reward, True, False, {}


class Barrier(Signpost):
    """A signpost at which one discrete action is illegal, and often the best one."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Any]:
        observation, _ = super().reset(seed=seed)
        self.legal = np.arange(3) != self.np_random.integers(3)
        return observation, {"action_mask": self.legal}

    def step(self, action: Any) -> Outcome:
        if not self.legal[round(2 * self.lever(action))]:
            raise AssertionError(
                f"The policy chose {action!r}, which the mask {self.legal.tolist()} rules out. `act` must obey"
                " `step.action_mask`, whether or not it explores."
            )
        return *super().step(action)[:4], {"action_mask": self.legal}


class Level(Problem):
    """The lever drains or fills a tank, which pays for being near 0 and never terminates. A load adds to the flow."""

    features = 2

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        self.steps = 0
        return self.show(*self.np_random.uniform(-1, 1, 2)), {}

    def step(self, action: Any) -> Outcome:
        level, load = self.observation.tolist()
        level, self.steps = min(max(level + self.lever(action) - 0.5 + 0.1 * load, -1), 1), self.steps + 1
        return self.show(level, load), -abs(level), False, self.steps == 20, {}


class Investment(Problem):
    """The lever sets a stake, which pays back threefold a step later if the task goes on.

    In the sound market the task does go on, but a time limit cuts four episodes in five before they pay. A stake is
    worth 3 for 1 there, and seems worth 0.6 to an agent that takes truncation for termination.

    In the failing market the task terminates, on the same observation that otherwise comes before payment. A stake
    costs 2 and is worth nothing there, but seems worth 3 to an agent that bootstraps past a termination.

    The best quarter of the episodes of random play all choose rightly, so an agent that clones them passes too.
    """

    features = 4
    SOUND, FAILING = (1.0, 0.0, 0.0, 0.0), (0.0, 1.0, 0.0, 0.0)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, Any]:
        super().reset(seed=seed)
        # An on-policy agent that stopped staking early would otherwise never find out what a stake is worth.
        if self.online and self.np_random.random() < 0.25:
            return self.show(0, 0, 1, self.np_random.random()), {}
        return self.show(*(self.SOUND if self.np_random.random() < 0.5 else self.FAILING)), {}

    def step(self, action: Any) -> Outcome:
        lever = self.lever(action)
        sound, failing, _, stake = self.observation.tolist()
        if sound:
            return self.show(0, 0, 1, lever), -lever, False, self.np_random.random() < 0.8, {}
        if failing:
            return self.show(0, 0, 1, lever), 2 * (1 - lever), True, False, {}
        return self.show(0, 0, 0, 0), 3 * stake, True, False, {}


def random_log(env: Problem) -> Dataset:
    """Whole episodes of uniformly random play, the same on every call."""
    env.action_space.seed(1)
    observation, info = env.reset(seed=0)
    masks: list[Any] = []
    rows: list[tuple[Any, ...]] = []
    ended = False
    while len(rows) < _LOGGED_STEPS or not ended:
        if "action_mask" in info:
            masks.append(info["action_mask"])
        action = env.action_space.sample(masks[-1].astype(np.int8) if masks else None)
        following, reward, terminated, truncated, info = env.step(action)
        rows.append((observation, action, reward, terminated, truncated, following))
        ended = terminated or truncated
        observation, info = env.reset() if ended else (following, info)
    observations, actions, rewards, terminations, truncations, followers = map(np.array, zip(*rows, strict=True))
    return from_steps(
        observations,
        actions,
        rewards,
        terminations,
        truncations,
        next_observations=followers,
        action_masks=masks or None,
        action_spec=spec_from_space(env.action_space),
    )
