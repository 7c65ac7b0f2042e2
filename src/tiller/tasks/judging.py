"""What a task's reward and limits read of a step, whether that step was logged or simulated."""

from tiller.tasks.expressions import Expression, Read, fold
from tiller.tasks.task import Task


def limit_shift(task: Task, limit: Expression, name: str) -> int:
    """A step answers for its own action, and for the readings that follow it, unless the limit says `next` itself."""
    return int(name not in task.actions and not any(shift > 0 for _, shift in limit.reads))


def limit_reader(task: Task, limit: Expression, read: Read) -> Read:
    return lambda name, shift: read(name, shift + limit_shift(task, limit, name))


def step_reads(task: Task) -> list[tuple[str, int]]:
    """Each name that judges a step, with how many steps later it is read."""
    reward = task.expressions.get("reward")
    limits = {(name, at + limit_shift(task, each, name)) for each in task.limit_expressions for name, at in each.reads}
    return sorted(limits | (reward.reads if reward else set()))


def signal_reads(task: Task) -> list[tuple[str, int]]:
    """The columns of a dataset's `signals`."""
    return [(name, shift) for name, shift in step_reads(task) if name in task.signals]


def word_codes(task: Task) -> dict[str, float]:
    """The numbers that stand for words in a dataset's `signals`. They depend on the task alone, and not on the log."""
    words = sorted({fold(word) for each in task.words.values() for word in each})
    return {word: float(number) for number, word in enumerate(words, 1)}
