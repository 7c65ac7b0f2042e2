"""A policy for one live episode at a time."""

import math
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import numpy.typing as npt
import torch

from tiller.core import (
    Box,
    Decision,
    Discrete,
    MultiDiscrete,
    Policy,
    Spec,
    Step,
    TillerError,
    Tree,
    execution_mode,
    lookup,
    team_members,
    to_numpy,
    to_torch,
    warn_once,
)
from tiller.core.errors import require_known
from tiller.core.specs import observed_mask
from tiller.core.trees import Array, map_tree
from tiller.envs.episodes import policy_device
from tiller.tasks.expressions import fold
from tiller.tasks.guarded_policy import GuardedPolicy
from tiller.tasks.guards import BAD_READING, OK
from tiller.tasks.observations import observation_vector, observed_values
from tiller.tasks.policy import TaskPolicy


class Actor:
    """Keeps a policy's state between calls: NumPy in, NumPy out. It puts the policy in eval mode."""

    def __init__(self, policy: Policy, *, explore: bool = False) -> None:
        cast(torch.nn.Module, policy).eval()
        self._policy, self._explore, self._device = policy, explore, policy_device(policy)
        self._guarded = isinstance(policy, GuardedPolicy)
        self.reset()

    @property
    def status(self) -> int:
        """Of the last call: 0 if all was well, 1 for a reading well outside the logs, and 2 for a bad reading.

        With 1 or 2, the action came from the guards. It is always 0 for a policy that has none.
        """
        return self._status

    def reset(self) -> None:
        """Start a new episode."""
        self._state, self._status = self._policy.initial_state(1), OK

    def __call__(self, observation: Tree, reward: float = 0.0, *, action_mask: Any = None) -> Any:
        """The action for one observation. `reward` is the one that came with it.

        A policy that learned from named columns also takes a dict of readings by those names, and passes over any
        others in it. Where the log's actions were labels, the answer is a label.
        Legal actions come from `action_mask`, or else from that key of a dict observation.

        A policy with a task takes a dict of the task's names, and gives positions in the task's order. Under an
        action's name it takes the position in force, and otherwise assumes its own last action. A bad
        reading is NaN or None, and `status` tells whether a guard took over.
        """
        decision, specs = self._decide(observation, reward, action_mask), self._policy.specs
        self._state, self._status = decision.state, OK if decision.status is None else int(decision.status)
        if self._status != OK:
            cause = "is bad" if self._status == BAD_READING else "is well outside the logs"
            warn_once(
                f"A reading {cause}, so the guards hold the action or fall back. Check actor.status at each step."
            )
        action, spec = map_tree(lambda batch: batch[0], to_numpy(decision.action)), specs.action
        if isinstance(spec, Discrete) and spec.labels:
            return spec.labels[action - spec.start]
        return specs.declared_action.unflatten(action) if specs.declared_action else action

    def probabilities(self, observation: Tree, reward: float = 0.0, *, action_mask: Any = None) -> Array:
        """The chance of each discrete action, in the order of a mask, when the policy explores.

        It takes the arguments of a call, but no step: a policy with memory stays where it was.
        """
        decision, spec = self._decide(observation, reward, action_mask), self._policy.specs.action
        if decision.log_probs is None:
            hint = "It chooses by value: use q_values." if decision.q_values is not None else f"Its actions are {spec}."
            raise TillerError(f"This policy gives no probabilities. {hint}")
        chances = to_numpy(decision.log_probs[0].exp())
        if isinstance(spec, MultiDiscrete):
            return np.concatenate([row[:size] for row, size in zip(chances, spec.sizes, strict=True)])
        return chances

    def q_values(self, observation: Tree, reward: float = 0.0, *, action_mask: Any = None) -> Array:
        """The value of each discrete action, legal or not, in the order of a mask. It takes no step.

        Only a policy that chooses by value has them: that of `dqn`, or of `cql` with discrete actions.
        """
        if (values := self._decide(observation, reward, action_mask).q_values) is None:
            raise TillerError(
                "This policy holds no Q-values: only those of dqn, and of cql with discrete actions, do."
                " `tiller estimate` gives the value of any policy."
            )
        return to_numpy(values[0])

    def _decide(self, observation: Tree, reward: float, action_mask: Any) -> Decision:
        if team_members(self._policy.specs) and not (isinstance(observation, Mapping) and "members" in observation):
            raise TillerError("This policy is a whole team. Give each member an Actor of policy.member(name).")
        if not math.isfinite(reward):
            raise TillerError(f"The reward is {reward}, so no action was chosen.")
        observes_mask = isinstance(observation, Mapping) and "action_mask" in observation
        if (declared := self._policy.specs.declared_action) and not isinstance(self._policy.specs.action, Box):
            action_mask = None if action_mask is None else declared.flatten_mask(action_mask)
            if observes_mask and not isinstance(observation["action_mask"], np.ndarray):
                observation = {**observation, "action_mask": declared.flatten_mask(observation["action_mask"])}
        if action_mask is None and observes_mask:
            action_mask = observed_mask({"action_mask": np.array([observation["action_mask"]], ndmin=2)})[0]
        bare = self._policy.policy if isinstance(self._policy, GuardedPolicy) else self._policy
        if action_mask is None and getattr(bare, "trained_with_masks", False):
            warn_once("This policy learned with masks of legal actions. Without action_mask=, it may break the rules.")
        if isinstance(self._policy, TaskPolicy):
            batch = self._task_observation(observation, self._policy)
        else:
            batch = self._batch_of_one(observation, self._policy.specs.observation, "observation")
        step = Step(
            observation=batch,
            reward=torch.tensor([float(reward)], device=self._device),
            action_mask=None if action_mask is None else to_torch(np.asarray(action_mask, bool)[None], self._device),
        )
        with torch.inference_mode(), execution_mode("eval"):
            return self._policy.act(step, self._state, explore=self._explore)

    def _task_observation(self, observation: Any, policy: TaskPolicy) -> Tree:
        values, last = observed_values(policy.task, observation), self._state["position"][0].tolist()
        for (name, tag), assumed in zip(policy.task.actions.items(), last, strict=True):
            if tag.max_move and name not in values and not self._state["has_acted"]:
                warn_once(f"The position of '{name}' was not given, so its first move starts from {assumed:g}.")
        return to_torch(observation_vector(policy.task, values, last)[None], self._device)

    def _batch_of_one(self, value: Tree, spec: Spec, name: str) -> Tree:
        if isinstance(spec, Mapping):
            if isinstance(value, tuple):  # A log's tuples were read as dicts with the keys "0", "1" and so on.
                value = {str(at): part for at, part in enumerate(value)}
            return {key: self._batch_of_one(lookup(value, key), spec[key], f"{name} '{key}'") for key in spec}
        if isinstance(spec, Box) and spec.names and hasattr(value, "keys"):  # A pandas row has keys too.
            value = _in_order(dict(value), spec.names, self._guarded)
        elif isinstance(value, Mapping):
            raise TillerError(f"The {name} must be {spec}, not a dict: this policy did not learn from named columns.")
        array = np.asarray(value)
        if array.dtype.kind not in "biuf" or not (self._guarded or np.isfinite(array).all()):
            raise TillerError(f"The {name} must hold finite numbers, got {value}.")
        if isinstance(spec, Discrete):
            if array.shape or not (self._guarded or array.item() in range(spec.start, spec.start + spec.n)):
                raise TillerError(f"The {name} must be {spec}, got {value}.")
        elif array.shape != spec.shape:
            raise TillerError(f"The {name} must have shape {spec.shape}, got {array.shape}.")
        elif isinstance(spec, Box) and spec.is_image and array.dtype != np.uint8:
            raise TillerError(f"The {name} is an image, and must hold bytes (uint8), got {array.dtype}.")
        return to_torch(array[None], self._device)


def _in_order(readings: Mapping[Any, Any], names: tuple[str, ...], guarded: bool) -> npt.NDArray[np.float64]:
    """The readings with these names, which like a table's columns match in any letter case."""
    folded = {str(key).strip().lower(): reading for key, reading in readings.items()}
    words = dict[str, list[str]]()
    for column, _, word in (name.partition(" = ") for name in names if name.lower() not in folded):
        words.setdefault(column, []).append(word)
    for column, known in words.items():  # A column of words was read as one flag for each.
        if all(known) and column.lower() in folded:
            require_known(given := fold(str(folded[column.lower()])), known, f"a word that '{column}' held in the logs")
            folded |= {f"{column} = {word}".lower(): word == given for word in known}
    values = []
    for name in names:
        if name.lower() not in folded:
            raise TillerError(f"The reading '{name}' is missing. The policy needs: {', '.join(names)}.")
        reading = np.asarray(readings.get(name, folded[name.lower()]))
        if reading.size != 1 or reading.dtype.kind not in "biuf" or not (guarded or np.isfinite(reading)):
            raise TillerError(f"The reading '{name}' must be one finite number, got {reading.tolist()!r}.")
        values.append(float(reading.item()))
    return np.array(values)
