"""Whether the logs can show what each action does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tiller.models.steps import Memories

_LITTLE_FREEDOM, _SIGNIFICANT, _CHUNK = 0.1, 4.5, 20_000
_DELAYS = (1, 2, 4, 8, 16, 32, 64, 128)
_FEEDBACK = "Its moves follow from the readings or the other actions, as in a closed loop whose setpoint never changes."


def hidden_gains(memories: Memories, rows: Tensor, actions: list[str]) -> Iterator[tuple[str, str]]:
    """Each action whose gain the `rows` cannot show, with the reason.

    Only an action's own moves show what it does: those that follow neither from its past nor from all else that the
    model sees. A setpoint is no input of the model, so its changes count as such moves. Under feedback, they must be
    more than a trace, and some measurement must be seen to answer them, which it does not if they are mere rounding.
    """
    steps, count = memories.steps, len(actions)
    gram, moments, squares = (
        sum(each) for each in zip(*(_products(memories, at) for at in rows.split(_CHUNK)), strict=True)
    )
    assert isinstance(gram, Tensor) and isinstance(moments, Tensor)
    gram, size = gram + 1e-12 * len(rows) * torch.eye(len(gram)), len(gram)
    inverse, depth, spare = (
        torch.linalg.inv(gram),
        (size - 1) // steps.rows.shape[1],
        max(len(rows) - size, len(rows) / 2),
    )
    effects = inverse @ moments
    noise = (squares - (effects * moments).sum(0)).clamp(min=1e-12 * len(rows)) / spare
    positions = steps.rows[rows, -count:].double()
    moves = (positions - steps.rows[steps.previous(rows), -count:]).square().mean(0)
    for at, (action, level, move) in enumerate(zip(actions, positions.var(0, correction=0), moves, strict=True)):
        newest = size - 1 - (count - at) * depth
        own = [*range(newest, newest + depth), -1]
        # The variance of the action that is left unexplained, by everything and by its own past.
        free = 1 / inverse[newest, newest].abs() / spare
        alone = 1 / torch.linalg.inv(gram[own][:, own])[0, 0].abs() / max(len(rows) - depth, 1)
        is_answered = (effects[newest].square() * free * spare / noise).max() > _SIGNIFICANT**2
        is_trace = free < _LITTLE_FREEDOM**2 * (move if depth > 1 else move.minimum(level)) and free < alone / 4
        has_feedback = free < alone * (0.95 - 4 * size**0.5 / len(rows))
        if level + move < 1e-12:
            yield action, f"'{action}' never moved, so the log cannot show its gain."
        elif is_trace or (has_feedback and not is_answered):
            yield action, f"The log cannot show the gain of '{action}'. {_FEEDBACK}"


def _products(memories: Memories, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For regressing the readings' later changes on the remembered values. A step test is a few rows, so all count."""
    steps, memory = memories.steps, memories[rows].double()
    plain = torch.cat([memory[..., :1], memory[..., 1:] + memory[..., :1]], -1).flatten(1)
    inputs, readings = torch.cat([plain, plain.new_ones(len(rows), 1)], 1), steps.rows[:, : steps.readings]
    later = rows[:, None] + torch.tensor(_DELAYS).minimum(steps.left[rows][:, None])
    changes = (readings[later] - readings[rows][:, None]).flatten(1).double()
    return inputs.T @ inputs, inputs.T @ changes, changes.square().sum(0)
