"""Functions over trees of tensors."""

import copy
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from tiller.core.errors import NonFiniteError, TillerError
from tiller.core.specs import Discrete, MultiDiscrete, Spec
from tiller.core.trees import NAMESPACE, Tree, map_tree, named_leaves


def to_torch(tree: Tree, device: torch.device | str | None = None) -> Tree:
    """Every leaf as a tensor of the same dtype on `device`, so that images travel as bytes.

    Like `torch.as_tensor`, this shares memory with an array where it can. A Python float takes torch's default dtype.
    """
    if isinstance(tree, np.ndarray):
        return _as_tensor(tree, device)
    return map_tree(lambda leaf: _as_tensor(leaf, device), tree)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to a device. From pinned memory a GPU's copy is only queued, so the host goes on to the next batch."""
    pinned = tensor.is_cpu and device.type == "cuda"
    return tensor.pin_memory().to(device, non_blocking=True) if pinned else tensor.to(device)


def to_numpy(tree: Tree) -> Tree:
    """Every leaf as an array, sharing memory with tensors on the CPU. bfloat16, which NumPy lacks, becomes float32."""
    return _as_array(tree) if isinstance(tree, Tensor) else map_tree(_as_array, tree)


def batch_shape(tree: Tree, ndim: int = 1) -> tuple[int, ...]:
    """The first `ndim` axes, which every leaf must share. `batch_shape(tree)[0]` is the batch size."""
    shapes = {tuple(leaf.shape[:ndim]) for leaf in optree.tree_leaves(tree, namespace=NAMESPACE)}
    if len(shapes) != 1 or len(shape := shapes.pop()) != ndim:
        found = (
            ", ".join(f"{path or 'the value'} {tuple(leaf.shape)}" for path, leaf in named_leaves(tree).items())
            or "no leaves"
        )
        raise TillerError(f"The leaves must share their first {ndim} axes, got {found}.")
    return shape


def tree_device(tree: Tree) -> torch.device:
    """The one device that holds every tensor in the tree."""
    devices = {leaf.device for leaf in optree.tree_leaves(tree, namespace=NAMESPACE) if isinstance(leaf, Tensor)}
    if len(devices) != 1:
        raise TillerError(f"Expected tensors on one device, got {', '.join(sorted(map(str, devices))) or 'none'}.")
    return devices.pop()


def merge_leading(tree: Tree, ndim: int = 2) -> Tree:
    """Merge the first `ndim` axes of every leaf: (B, T, ...) becomes (B * T, ...). `Tensor.unflatten` undoes it."""
    if ndim < 1:
        raise TillerError(f"ndim must be at least 1, got {ndim}.")
    batch_shape(tree, ndim)
    return map_tree(lambda leaf: leaf.flatten(0, ndim - 1), tree)


def repeat_new_axis(tree: Tree, times: int, dim: int = 0) -> Tree:
    """Repeat every leaf along a new axis: (B, ...) becomes (B, times, ...) for `dim=1`. The results are views."""
    if times < 0:
        raise TillerError(f"times must not be negative, got {times}.")
    return map_tree(lambda leaf: leaf.expand(times, *leaf.shape).movedim(0, dim), tree)


def match_rank(tensor: Tensor, other: Tensor) -> Tensor:
    """Append unit axes to `tensor`, whose shape must begin `other`'s: (B,) with (B, H, W) gives (B, 1, 1)."""
    if other.shape[: tensor.ndim] != tensor.shape:
        raise TillerError(f"The shape {tuple(other.shape)} does not begin with {tuple(tensor.shape)}.")
    return tensor.reshape((*tensor.shape, *(1,) * (other.ndim - tensor.ndim)))


def reset_state(state: Tree, initial: Tree, mask: Tensor) -> Tree:
    """`initial` in the rows where `mask` is set and `state` in the others, with no host read.

    `mask` has the batch shape. The two trees have the same structure, and leaves of equal shape (*batch, ...).
    """
    flagged = mask.bool()

    def choose(current: Tensor, fresh: Tensor) -> Tensor:
        if current.shape != fresh.shape:
            raise TillerError(f"A state has shape {tuple(current.shape)}, but its initial value {tuple(fresh.shape)}.")
        return torch.where(match_rank(flagged, current), fresh.to(current.dtype), current)

    try:
        return map_tree(choose, state, initial)
    except ValueError as error:
        raise TillerError(f"Cannot reset the state: {error}") from None


def detach(tree: Tree) -> Tree:
    """The tree cut from the autograd graph. Leaves may be tensors or `torch.distributions`; others pass through."""
    return _detach(tree, {})


def check_finite(tree: Tree) -> None:
    """Raise `NonFiniteError`, naming the dotted path of each leaf that holds a NaN or an infinity. Reads the device."""
    bad = [path or "the value" for path, leaf in named_leaves(tree).items() if not _is_finite(leaf)]
    if bad:
        raise NonFiniteError(f"NaN or infinity in {', '.join(bad)}.")


def _as_tensor(leaf: Any, device: torch.device | str | None) -> Tensor:
    if not isinstance(leaf, np.ndarray):
        if isinstance(leaf, Tensor | int | float) and not isinstance(leaf, np.generic):
            return torch.as_tensor(leaf, device=device)
        leaf = np.asarray(leaf)
    if leaf.dtype.kind not in "biufc":
        raise TillerError(f"Only numbers can become tensors, got values of type {leaf.dtype}.")
    try:
        tensor = torch.from_numpy(leaf if leaf.flags.writeable else leaf.copy())
    except ValueError:  # torch cannot view negative strides, odd strides or a foreign byte order
        tensor = torch.from_numpy(leaf.astype(leaf.dtype.newbyteorder("="), order="C"))
    return tensor if device is None else tensor.to(device)


def _as_array(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return np.asarray(leaf)
    return (leaf.float() if leaf.dtype == torch.bfloat16 else leaf).numpy(force=True)


def _is_finite(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        return bool(leaf.isfinite().all())
    array = np.asarray(leaf)
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())


def _detach(tree: Tree, copies: dict[int, Any]) -> Tree:
    def cut(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach()
        if not isinstance(leaf, Distribution | Transform):
            return leaf
        if id(leaf) not in copies:  # parts may refer to each other
            copies[id(leaf)] = twin = copy.copy(leaf)
            # A weak reference is a transform's cached inverse, which belongs to the original and is made on demand.
            held = {key: None if isinstance(value, weakref.ref) else value for key, value in vars(leaf).items()}
            vars(twin).update(_detach(held, copies))
        return copies[id(leaf)]

    return map_tree(cut, tree)


def zeros(spec: Spec, *batch: int, device: torch.device | str | None = None) -> Any:
    """A tree of zero tensors with leading shape `batch`. A discrete leaf takes its first value, `start`."""
    if isinstance(spec, Mapping):
        return {key: zeros(spec[key], *batch, device=device) for key in sorted(spec)}
    if isinstance(spec, Discrete):
        return torch.full(batch, spec.start, device=device)
    if isinstance(spec, MultiDiscrete):
        return torch.tensor(spec.starts, device=device).repeat(*batch, 1)
    return torch.zeros((*batch, *spec.shape), dtype=getattr(torch, spec.dtype), device=device)
