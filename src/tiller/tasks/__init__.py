"""Task files and their expressions, and the history and move limits that a task puts inside a policy."""

from tiller.tasks.task import Tag, Task, TaskSource, as_task

__all__ = ["Tag", "Task", "TaskSource", "as_task"]
