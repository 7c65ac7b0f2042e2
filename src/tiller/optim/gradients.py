"""Combine gradients: across trees, and across the ranks of a distributed run."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import optree
import torch
import torch.distributed as dist
from torch import Tensor

from tiller.core.distributed.collectives import sum_over_ranks_
from tiller.core.errors import TillerError
from tiller.core.trees import NAMESPACE, Tree


def tree_add_(target: Tree, source: Tree) -> Tree:
    """Add each leaf of `source` to the same leaf of `target` in place, and return `target`.

    Leaves are tensors or arrays. Keys and shapes must agree, and nothing is changed unless they all do.
    """
    _, columns = _align([target, source])
    if not all(isinstance(ours, Tensor | np.ndarray) for ours, _ in columns):
        raise TillerError("Only tensors and arrays can be added to in place.")
    for ours, theirs in columns:
        ours += theirs
    return target


def tree_sum(trees: Iterable[Tree]) -> Tree:
    """The leaf-by-leaf sum of trees with the same keys and shapes, in new tensors or arrays."""
    structure, columns = _align(list(trees))
    # Multiplying by 1 copies the first leaf, so that the sum of a single tree shares nothing with it.
    return structure.unflatten(functools.reduce(operator.add, rest, first * 1) for first, *rest in columns)


def tree_mean(trees: Iterable[Tree]) -> Tree:
    """The leaf-by-leaf mean of trees with the same keys and shapes."""
    trees = list(trees)
    return optree.tree_map(lambda total: total / len(trees), tree_sum(trees), namespace=NAMESPACE)


@torch.no_grad()
def average_gradients(parameters: Iterable[Tensor]) -> None:
    """Replace each `.grad` by its mean over all ranks, in one exchange per dtype. A lone process does nothing.

    Every rank must call it with the same parameters. A rank with no gradient for one counts as zero, and a parameter
    that no rank used keeps `None`; telling the two apart is a host read, made only on ranks that lack a gradient.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1:
        return
    buckets: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for parameter in parameters:
        if parameter.requires_grad:
            buckets.setdefault((parameter.dtype, parameter.device), []).append(parameter)
    for bucket in buckets.values():
        pieces = [(torch.zeros_like(each) if each.grad is None else each.grad).flatten() for each in bucket]
        flat = torch.cat([*pieces, bucket[0].new_tensor([each.grad is not None for each in bucket])])
        sum_over_ranks_(flat.div_(dist.get_world_size()))
        *means, used = flat.split([*map(len, pieces), len(bucket)])
        for index, (parameter, mean) in enumerate(zip(bucket, means, strict=True)):
            if parameter.grad is None and used[index]:
                parameter.grad = torch.empty_like(parameter)
            if parameter.grad is not None:
                parameter.grad.copy_(mean.view(parameter.shape))


def _align(trees: list[Tree]) -> tuple[optree.PyTreeSpec, list[tuple[Any, ...]]]:
    """The trees' common structure and, for each leaf, its value in every tree."""
    if not trees:
        raise TillerError("At least one tree is needed.")
    structure = optree.tree_structure(trees[0], namespace=NAMESPACE)
    try:
        columns = list(zip(*map(structure.flatten_up_to, trees), strict=True))
    except ValueError as error:
        raise TillerError(f"The trees differ in structure: {error}") from None
    for path, column in zip(structure.paths(), columns, strict=True):
        name = ".".join(map(str, path)) or "the root"
        if not all(optree.tree_is_leaf(leaf, namespace=NAMESPACE) for leaf in column):
            raise TillerError(f"The trees differ in structure at {name}.")
        if len(shapes := {tuple(np.shape(leaf)) for leaf in column}) > 1:
            raise TillerError(f"The trees differ in shape at {name}: {', '.join(map(str, sorted(shapes)))}.")
    return structure, columns
