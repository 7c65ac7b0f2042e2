"""A task's policy in an environment, whose observations and actions are laid out in its own way."""

import dataclasses

import numpy as np
import torch
from torch import nn

from tiller.core import Box, Decision, Policy, Specs, Step, TillerError, Tree, to_numpy, zeros
from tiller.core.trees import map_tree
from tiller.envs.making import EnvSource, env_name, specs_from_env
from tiller.tasks.observations import element_indices, observation_vector, observed_values
from tiller.tasks.policy import TaskPolicy


def adapted(policy: Policy, env: EnvSource) -> Policy:
    """`policy` itself, unless it has a task."""
    return _Adapter(policy, env) if isinstance(policy, TaskPolicy) else policy


class _Adapter(nn.Module):
    def __init__(self, policy: TaskPolicy, env: EnvSource) -> None:
        super().__init__()
        self.policy, self.training, task, offered = policy, policy.training, policy.task, specs_from_env(env)
        names = list(task.actions)
        places = element_indices(task, names) or list(range(len(names)))
        try:
            self._values(to_numpy(zeros(offered.observation, 1)), 0)
            if not isinstance(offered.action, Box) or sorted(places) != list(range(offered.action.low.size)):
                raise TillerError(
                    f"The task sets {', '.join(names)}, but the environment's action is {offered.action}."
                )
        except TillerError as error:
            raise TillerError(f"The task does not fit {env_name(env)}. {error}") from None
        self._order, self._shape = np.argsort(places).tolist(), offered.action.shape
        self._dtype = getattr(torch, offered.action.dtype)
        guard = policy.action_guard
        low, high = (bound[self._order].reshape(self._shape).tolist() for bound in (guard.low, guard.high))
        self.specs = Specs(observation=offered.observation, action=Box(self._shape, low, high, offered.action.dtype))

    def initial_state(self, batch: int) -> Tree:
        return self.policy.initial_state(batch)

    def act(self, step: Step, state: Tree, *, explore: bool = False) -> Decision:
        observation, task, last = to_numpy(step.observation), self.policy.task, state["position"].tolist()
        rows = np.stack([observation_vector(task, self._values(observation, at), row) for at, row in enumerate(last)])
        seen = dataclasses.replace(step, observation=torch.from_numpy(rows).to(step.reward.device))
        decision = self.policy.act(seen, state, explore=explore)
        action = decision.action[:, self._order].reshape(-1, *self._shape)
        return dataclasses.replace(decision, action=action.to(self._dtype))

    def _values(self, observation: Tree, row: int) -> dict[str, float]:
        return observed_values(self.policy.task, map_tree(lambda column: column[row], observation))
