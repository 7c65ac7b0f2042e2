"""The readings and the actions of a program, in order, with what a person needs to know to wire them."""

from tiller.core import Box, Discrete, MultiDiscrete, spec_leaves
from tiller.core.specs import Leaf
from tiller.data.ranges import element_names
from tiller.exporting.graph import StepGraph
from tiller.exporting.source.program import Signal
from tiller.tasks.policy import TaskPolicy
from tiller.tasks.task import Task

MASKS = ("action_mask", "observation.action_mask")


def reading_signals(graph: StepGraph) -> list[Signal]:
    if isinstance(graph.policy, TaskPolicy):
        task = graph.policy.task
        roles = {
            name: role[:-1] for role in ("measurements", "setpoints", "disturbances") for name in getattr(task, role)
        }
        roles |= dict.fromkeys(task.actions, "position in force")
        return [Signal(name, f"{role}{_column(task, name)}") for name, role in roles.items()]
    leaves = spec_leaves(graph.specs.observation).items()
    signals = [Signal(name, "reading") for path, leaf in leaves for name in element_names(path or "observation", leaf)]
    choices = graph.example["action_mask"].shape[1] if "action_mask" in graph.example else 0
    return signals + [Signal(f"legal[{at}]", "1 if this choice is allowed, or 0") for at in range(choices)]


def action_signals(graph: StepGraph) -> list[Signal]:
    if isinstance(graph.policy, TaskPolicy):
        task, signals = graph.policy.task, []
        for name, tag in task.actions.items():
            move = f", by at most {tag.max_move:g} a step" if tag.max_move else ""
            fallback = "" if tag.fallback is None else f", with the fallback {tag.fallback:g}"
            signals.append(Signal(name, f"from {tag.low:g} to {tag.high:g}{move}{fallback}{_column(task, name)}"))
        return signals
    (spec,) = spec_leaves(graph.specs.action).values()
    labels = numeric_labels(graph)
    ranges = [f"one of {', '.join(map(str, labels))}"] if labels else _ranges(spec)
    return list(map(Signal, element_names("action", spec), ranges))


def numeric_labels(graph: StepGraph) -> list[float]:
    """The labels, if a float32 can hold them. Any others are given as their indices."""
    numbers = [each for each in graph.labels if not isinstance(each, str) and abs(each) <= 2**24]
    return numbers if len(numbers) == len(graph.labels) else []


def _ranges(spec: Leaf) -> list[str]:
    if isinstance(spec, Box):
        return [f"from {low:g} to {high:g}" for low, high in zip(spec.low.flat, spec.high.flat, strict=True)]
    if isinstance(spec, Discrete):
        spec = MultiDiscrete((spec.n,), (0 if spec.labels else spec.start,))
    return [
        f"a whole number from {start} to {start + size - 1}"
        for start, size in zip(spec.starts, spec.sizes, strict=True)
    ]


def _column(task: Task, name: str) -> str:
    tag = task.tags[name]
    return (f", in {tag.unit}" if tag.unit else "") + (f", logged as {tag.column}" if tag.column else "")
