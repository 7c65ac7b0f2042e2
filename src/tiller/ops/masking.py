"""Choices among legal actions. Values and masks have the same shape, (..., N), and a set mask entry means legal."""

import torch
from torch import Tensor

from tiller.ops._checks import check_same_shape


def masked_softmax(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """Softmax over the legal entries of the last axis, and exactly 0 on the others (Huang and Ontanon 2022).

    Masked logits have no effect, even if they are NaN. A row with nothing legal is uniform, so padding stays finite.
    """
    return _mask_logits(logits, mask).softmax(-1)


def masked_log_softmax(logits: Tensor, mask: Tensor | None = None) -> Tensor:
    """The logarithm of `masked_softmax`, (..., N) to (..., N).

    Masked entries get the dtype's lowest finite number rather than -inf. Its exp is still exactly 0, and the
    p ln p of an entropy is 0 rather than NaN.
    """
    log_probs = _mask_logits(logits, mask).log_softmax(-1)
    return log_probs if mask is None else log_probs.clamp(min=torch.finfo(log_probs.dtype).min)


def best_index(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """The index of the largest legal value: (..., N) to (...). Ties go to the first; a row with none legal gives 0."""
    if mask is not None:
        check_same_shape(values=values, mask=mask)
        values = values if values.is_floating_point() else values.double()
        # The clamp lets a legal -inf still beat the masked entries.
        values = torch.where(mask.bool(), values.clamp(min=torch.finfo(values.dtype).min), -torch.inf)
    return values.argmax(-1)


def best_one_hot(values: Tensor, mask: Tensor | None = None) -> Tensor:
    """A one-hot of `best_index`, with the shape and dtype of `values`. Every row has exactly one 1."""
    return torch.zeros_like(values).scatter_(-1, best_index(values, mask).unsqueeze(-1), 1)


def _mask_logits(logits: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return logits
    check_same_shape(logits=logits, mask=mask)
    mask = mask.bool()
    fill = torch.where(mask.any(-1, keepdim=True), -torch.inf, 0.0).to(logits.dtype)
    return torch.where(mask, logits, fill)
