"""One step of a policy as a function of named tensors, which is all that an exported graph can be."""

import copy
from collections.abc import Mapping
from typing import Any, cast

import optree
import torch
from torch import Tensor, nn

from tiller.core import NAMESPACE, Box, Discrete, Policy, Step, flat_size, zeros
from tiller.core.specs import observed_mask, spec_to_json
from tiller.core.trees import flatten_dotted, named_leaves, unflatten_dotted
from tiller.tasks.policy import TaskPolicy


class StepGraph(nn.Module):
    """Maps the tensors of `example` to those of `outputs`, in order, by the policy's best action.

    State that the best action leaves as it is, such as exploration noise, stays inside. With `float32`, nothing in the
    graph is float64.
    """

    def __init__(self, policy: Policy, *, masked: bool, float32: bool = False) -> None:
        super().__init__()
        self.policy, self.specs = copy.deepcopy(policy) if float32 else policy, policy.specs
        observation, action = self.specs.observation, self.specs.action
        self._observes_mask = isinstance(observation, Mapping) and "action_mask" in observation
        self._observes_mask &= not isinstance(action, Box)
        self.labels = action.labels if isinstance(action, Discrete) else ()
        self.has_text_labels = any(isinstance(label, str) for label in self.labels)
        kind = torch.int64 if all(isinstance(label, int) for label in self.labels) else torch.float64
        numeric = self.labels and not self.has_text_labels
        self.numeric_labels = nn.Buffer(torch.tensor(self.labels, dtype=kind)) if numeric else None

        before = policy.initial_state(1)
        first = policy.act(Step(observation=zeros(observation, 1), reward=torch.zeros(1)), before)
        kept = named_leaves(first.state, "state")
        self.initial_state = {
            name: leaf for name, leaf in named_leaves(before, "state").items() if leaf is not kept[name]
        }
        self.example = flatten_dotted(zeros(observation, 1), "observation")
        """A batch of one for each input, by name."""
        if masked and not self._observes_mask:
            self.example["action_mask"] = torch.ones(1, flat_size(action), dtype=torch.bool)
        if self.initial_state:
            self.example |= {"reward": torch.zeros(1), **self.initial_state}
        self.outputs = ["action", *(f"next_{name}" for name in self.initial_state)]
        self.outputs += [] if first.status is None else ["status"]
        if float32:
            self.float()
            self.example, self.initial_state = (
                {name: as_float32(row) for name, row in rows.items()} for rows in (self.example, self.initial_state)
            )
        self.eval()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, batch = dict(zip(self.example, inputs, strict=True)), inputs[0].shape[0]
        observation, mask = unflatten_dotted(self.specs.observation, given, "observation"), given.get("action_mask")
        if self._observes_mask:
            mask = observed_mask(observation).bool()
        fresh = self.policy.initial_state(batch)
        leaves = [given.get(name, leaf) for name, leaf in named_leaves(fresh, "state").items()]
        state = optree.tree_structure(fresh, namespace=NAMESPACE).unflatten(leaves)
        step = Step(observation=observation, reward=given.get("reward", torch.zeros(batch)), action_mask=mask)
        decision = self.policy.act(step, state)
        action, reached = decision.action, named_leaves(decision.state, "state")
        if self.labels:
            action = action - cast(Discrete, self.specs.action).start
        if self.numeric_labels is not None:
            action = self.numeric_labels[action]
        status = [] if decision.status is None else [decision.status]
        return action, *(reached[name] for name in self.initial_state), *status

    def metadata(self) -> dict[str, Any]:
        """What a caller needs beside the graph, as JSON data."""
        optional = {"task": self.policy.task.to_dict()} if isinstance(self.policy, TaskPolicy) else {}
        if self.specs.declared_action:
            optional["declared_action"] = self.specs.declared_action.to_json()
        return {
            "format": 1,
            "inputs": {name: _describe(tensor) for name, tensor in self.example.items()},
            "outputs": self.outputs,
            "observation": spec_to_json(self.specs.observation),
            "action": spec_to_json(self.specs.action),
            "initial_state": {name: tensor[0].tolist() for name, tensor in self.initial_state.items()},
        } | optional


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor


def _describe(batch: Tensor) -> dict[str, Any]:
    return {"dtype": str(batch.dtype).removeprefix("torch."), "shape": list(batch.shape[1:])}
