"""The program of a guarded policy: its history and guards, as `tiller.tasks` has them, around its traced network."""

import textwrap
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import torch

from tiller.core import spec_leaves
from tiller.exporting.graph import StepGraph
from tiller.exporting.source.names import identifiers
from tiller.exporting.source.program import Program, Variable, variable
from tiller.exporting.source.signals import MASKS, action_signals, numeric_labels, reading_signals
from tiller.exporting.source.statements import Statements
from tiller.exporting.source.terms import Cell, Number, UnwritableError, count_uses
from tiller.exporting.source.tracing import trace
from tiller.tasks.guarded_policy import GuardedPolicy
from tiller.tasks.guards import BAD_READING, LARGEST, MOST_EASING, OK, OUTSIDE_LOGS
from tiller.tasks.policy import TaskPolicy
from tiller.tasks.task import MOST_CARRIED

Guarded: TypeAlias = TaskPolicy | GuardedPolicy


def build_program(graph: StepGraph, *, switches: bool) -> Program:
    """With `switches`, the program also reads the flags `automatic` and `readings_good`."""
    if any(getattr(leaf, "is_image", False) for leaf in spec_leaves(graph.specs.observation).values()):
        raise UnwritableError("sees images")
    builder = _Builder(graph, switches)
    return Program(
        text="\n".join(builder.parts()),
        declared=builder.declared,
        readings=reading_signals(graph),
        actions=action_signals(graph),
        labels=[] if numeric_labels(graph) else list(map(str, graph.labels)),
        period=builder.task.seconds if builder.task else None,
    )


class _Builder:
    def __init__(self, graph: StepGraph, switches: bool) -> None:
        assert isinstance(graph.policy, Guarded)
        self.graph, self.switches = graph, switches
        self.policy: Guarded = graph.policy
        self.task = self.policy.task if isinstance(self.policy, TaskPolicy) else None
        self.first = self.policy.initial_state(1)
        self.count = self.first["position"].numel()
        self.declared: dict[str, Variable] = {"i": variable("local", 0), "j": variable("local", 0)}

    def parts(self) -> Iterator[str]:
        if isinstance(self.policy, TaskPolicy):
            yield from map(textwrap.dedent, self._observe(self.policy))
        else:
            yield textwrap.dedent(self._judge())
        yield from self._network()
        yield from map(textwrap.dedent, self._act())

    def _is_valid(self, at: str) -> str:
        flag = "readings_good and " * self.switches
        return f"{flag}readings[{at}] >= valid_low[{at}] and readings[{at}] <= valid_high[{at}]"

    def _judge(self, if_good: str = "") -> str:
        guard = self.policy.reading_guard
        self.declared |= {
            "valid_low": variable("constant", guard.valid_low, "A reading outside this range is bad."),
            "valid_high": variable("constant", guard.valid_high),
            "usual_low": variable("constant", guard.usual_low, "One outside this range is well outside the logs."),
            "usual_high": variable("constant", guard.usual_high),
        }
        return f"""
            "Judge the readings. A comparison with NaN is false."
            status = {OK}
            for i in range({len(guard.valid_low)}):
                if not ({self._is_valid("i")}):
                    status = {BAD_READING}
                elif readings[i] < usual_low[i] or readings[i] > usual_high[i]:
                    if status == {OK}: status = {OUTSIDE_LOGS}
                {if_good}
            """

    def _observe(self, policy: TaskPolicy) -> Iterator[str]:
        task, (_, steps, width) = policy.task, self.first["history"].shape
        now, readings = steps - 1, len(task.readings)
        self.declared |= {
            "history": variable("state", np.zeros((steps, width)), "What the policy has seen, oldest first."),
            "guarded_steps": variable("state", MOST_CARRIED + 1, "How long a guard has had the actions."),
            "features": variable("local", np.zeros(policy.features.size)),
            "has_acted": variable("state", False),
            "span": variable("local", 0.0),
        }
        if now:
            yield f"""
                "Make room in the history. A reading that is turned down will keep its last good value."
                for j in range({now}):
                    for i in range({width}):
                        history[j, i] = history[j + 1, i]
                """
        yield self._judge(f"elif i < {readings}: history[{now}, i] = readings[i]")
        at, follows = f"i + {readings}", "not (has_acted and automatic)" if self.switches else "not has_acted"
        yield f"""
            "Take the positions in force. The last action stands in for a bad one, if that action was in force."
            for i in range({self.count}):
                if {self._is_valid(at)}:
                    position[i] = clamp(readings[{at}], low[i], high[i])
                elif {follows}:
                    span = high[i] - low[i]
                    if readings[{at}] >= low[i] - span and readings[{at}] <= high[i] + span:
                        position[i] = clamp(readings[{at}], low[i], high[i])
                {f"history[{now}, {at}] = position[i]" if width > readings else ""}
            has_acted = True
            """
        if now:
            yield f"""
                "At the start, and after a long fault, the history is copies of these readings."
                if guarded_steps > {MOST_CARRIED}:
                    for j in range({now}):
                        for i in range({width}):
                            history[j, i] = history[{now}, i]
                """
        yield f"""
            "The features are the newest values, the error of each setpoint, and older values less the newest."
            for i in range({width}):
                features[i] = history[{now}, i]
            """
        for error, (name, tag) in enumerate(task.setpoints.items(), width):
            yield f"features[{error}] = features[{task.readings.index(name)}] - features[{task.readings.index(tag.of)}]"
        if now:
            yield f"""
                for j in range({now}):
                    for i in range({width}):
                        features[{width} * j + i + {width + len(task.setpoints)}] = history[j, i] - features[i]
                """

    def _network(self) -> Iterator[str]:
        """It sets `chosen`. Any memory of the agent's policy moves on only if all is well."""
        inner = StepGraph(self.policy.policy, masked="action_mask" in self.graph.example)
        inner.numeric_labels = None
        memories = {
            name: own.lower().replace("state", "memory", 1)
            for name, own in zip(inner.initial_state, identifiers(inner.initial_state), strict=True)
        }
        inputs, taken = [], 0
        for name, row in inner.example.items():
            if name in memories or name == "reward":
                cells = [Cell(memories.get(name, name), at) for at in range(row.numel())]
            else:
                cells = [Cell("features" if self.task else "readings", taken + at) for at in range(row.numel())]
                taken += len(cells)
            inputs.append((torch.ones_like(row) if name in MASKS else row, cells))
        outputs = trace(inner, inputs)
        if Cell("reward", 0) in count_uses(each for output in outputs for each in output):
            raise UnwritableError("needs the reward at each step")
        statements, computed = (
            Statements(),
            dict(zip(["chosen", *(f"next_{each}" for each in memories.values())], outputs, strict=True)),
        )
        self.declared |= {"chosen": variable("local", np.zeros(self.count))}

        if self.task and memories:
            manual = " Nor does it in manual, where it might wind up." * self.switches
            yield f'"At the start, and after a long fault, the policy remembers nothing.{manual}"'
            yield f"if guarded_steps > {MOST_CARRIED}{' or not automatic' * self.switches}:"
            first = {
                memories[name]: list(map(Number, row.flatten().tolist())) for name, row in inner.initial_state.items()
            }
            yield from (f"    {line}" for line in statements.assign(first))
        yield '"Ask the policy, if all is well."'
        yield f"if status == {OK}:"
        check = [f"for i in range({self.count}):", f"    if not abs(chosen[i]) <= {LARGEST}: status = {BAD_READING}"]
        yield from (f"    {line}" for line in (*statements.assign(computed), *check))
        yield from [f"    if status == {OK}:"] * bool(memories)
        for name, memory in memories.items():
            row = inner.initial_state[name].flatten().float()
            self.declared |= {memory: variable("state", row), f"next_{memory}": variable("local", 0 * row)}
            kept = statements.assign({memory: [Cell(f"next_{memory}", at) for at in range(len(row))]})
            yield from (f"        {line}" for line in kept)
        self.declared |= statements.variables

    def _act(self) -> Iterator[str]:
        acting, guard = f"status == {OK}" + " and automatic" * self.switches, self.policy.action_guard
        first = self.first["position"].flatten().float()
        self.declared["position"] = variable("state", 0 * first if self.graph.labels else first, "The last action.")
        if guard is None:
            self.declared["labels"] = variable("constant", np.array(labels := numeric_labels(self.graph), float))
            yield f"""
                "Take the choice of the policy, or else hold the last."
                for i in range({self.count}):
                    if {acting}:
                        position[i] = chosen[i]
                    actions[i] = {"labels[whole(position[i])]" if labels else "position[i]"}
                """
            return
        self.declared |= {
            "low": variable("constant", guard.low, "The bounds of each action."),
            "high": variable("constant", guard.high),
            "limited": variable("constant", guard.limited, "Whether the policy chooses a move, or a position."),
            "max_move": variable("constant", guard.max_move, "Just under the limit, to leave room for rounding."),
            "falls_back": variable("constant", guard.falls_back),
            "fallback": variable("constant", guard.rest),
            "easing": variable("state", 0.0, "How gently an action with no move limit returns to the policy."),
            "target": variable("local", 0.0),
        }
        moved, eased = "position[i] + chosen[i]", "chosen[i] + (position[i] - chosen[i]) * (easing / (1.0 + easing))"
        wanted = (
            moved if guard.limited.all() else f"{moved} if limited[i] else {eased}" if guard.limited.any() else eased
        )
        falls_back = f"elif {'automatic and ' * self.switches}falls_back[i]: target = fallback[i]"
        limit = "target = clamp(target, position[i] - max_move[i], position[i] + max_move[i])"
        yield f"""
            "Follow the policy, or else hold or fall back. Either way, keep to the limits."
            for i in range({self.count}):
                target = position[i]
                if {acting}:
                    target = {wanted}
                {falls_back if guard.falls_back.any() else ""}
                {limit if guard.limited.any() else ""}
                position[i] = clamp(target, low[i], high[i])
                actions[i] = position[i]
            """
        if not guard.limited.all():
            yield f"easing = clamp(easing - 1.0 if {acting} else easing + 1.0, 0.0, {float(MOST_EASING)})"
        if self.task:
            yield f"""
                if status == {OK}:
                    guarded_steps = 0
                elif guarded_steps <= {MOST_CARRIED}:
                    guarded_steps += 1
                """
