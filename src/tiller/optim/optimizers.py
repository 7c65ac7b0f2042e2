"""Build, step, copy and reset torch optimisers."""

import copy
import inspect
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from tiller.core.distributed.collectives import world_size
from tiller.core.errors import TillerError
from tiller.core.runtime.compiling import uncompiled
from tiller.optim._foreach import foreach
from tiller.optim.gradients import average_gradients

_averaged: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def adam(
    params: Iterable[Tensor] | Iterable[dict[str, Any]],
    lr: float,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
) -> torch.optim.AdamW:
    """torch's fused AdamW (Loshchilov and Hutter, 2019) over parameters or groups. Without decay it is plain Adam."""
    try:
        return _AdamW(params, lr, betas=betas, eps=eps, weight_decay=weight_decay, fused=True)
    except ValueError as error:
        raise TillerError(f"Cannot build the optimiser: {error}") from None


class _AdamW(torch.optim.AdamW):
    """Calls the fused kernel directly, since on small networks the way there costs more."""

    # Torch's wrappers around these import its compiler, which is slow and takes much memory.
    add_param_group = inspect.unwrap(Optimizer.add_param_group)
    state_dict = inspect.unwrap(Optimizer.state_dict)
    load_state_dict = inspect.unwrap(Optimizer.load_state_dict)

    def step(self, closure: Any = None) -> Any:
        if closure:
            return super().step(closure)
        with torch.no_grad():
            for group in self.param_groups:
                if weights := [p for p in group["params"] if p.grad is not None]:
                    foreach.adamw_(weights, [p.grad for p in weights], list(map(self._state_of, weights)), group)
        return None

    def _state_of(self, weight: Tensor) -> dict[str, Tensor]:
        if not (state := self.state[weight]):
            state["step"] = weight.new_zeros((), dtype=torch.float32)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        return state


@uncompiled
def minimize(loss: Tensor, optimizer: Optimizer, *, max_grad_norm: float | None = None) -> Tensor | None:
    """Take one step down a scalar loss: clear the gradients, backpropagate, clip and step. Nothing is read to the host.

    Only the optimiser's own parameters receive gradients, so an actor's loss leaves its critic's `.grad` alone.
    In a run on several ranks they are then averaged over the ranks. Clipping divides them by
    max(1, joint L2 norm / max_grad_norm).

    Returns the norm before clipping, or `None` if `max_grad_norm` is `None`. Pass `math.inf` to measure it only.
    """
    if loss.numel() != 1:
        raise TillerError(f"The loss must be a scalar, got shape {tuple(loss.shape)}. Take its mean.")
    if max_grad_norm is not None and not max_grad_norm > 0:
        raise TillerError(f"max_grad_norm must be positive, or None for no clipping, got {max_grad_norm}.")
    trainable = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None  # `zero_grad` does the same behind a profiler scope that costs more than this loop
            if parameter.requires_grad:
                trainable.append(parameter)
    if not trainable:
        raise TillerError("Every parameter of this optimiser is frozen.")
    loss.backward(inputs=trainable)
    if shared := world_size() > 1:
        average_gradients(trainable)
    gradients = [gradient for parameter in trainable if (gradient := parameter.grad) is not None]
    if not gradients:
        raise TillerError("The loss depends on none of this optimiser's parameters.")
    norm = None
    if max_grad_norm is not None:
        norm = joint_norm(gradients)
        foreach.scale_(gradients, clip_factor(norm, max_grad_norm))
    if shared:
        _averaged.add(optimizer)
    optimizer.step()
    return norm


def average_before_steps(optimizer: Optimizer) -> None:
    """Average the gradients over ranks even when `step` is called by hand, rather than by `minimize`."""

    def average(optimizer: Optimizer, *arguments: object) -> None:
        if optimizer not in _averaged and world_size() > 1:
            average_gradients(optimized(optimizer))

    optimizer.register_step_pre_hook(average)
    optimizer.register_step_post_hook(lambda optimizer, *arguments: _averaged.discard(optimizer))


def reset_optimizer(optimizer: Optimizer) -> None:
    """Forget moments and step counts, as if no step had been taken. Hyperparameters stay."""
    if isinstance(optimizer, torch.optim.Adagrad):  # it makes its state when built, and not on the first step
        for state in optimizer.state.values():
            state["step"].zero_()
            state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        optimizer.state.clear()


def copy_optimizer_state(target: Optimizer, source: Optimizer) -> None:
    """Give `target` its own copy of the moments and step counts of `source`. It keeps its hyperparameters.

    Parameters are paired in order, and must agree in shape.
    """
    if type(target) is not type(source):
        raise TillerError(f"Cannot copy the state of {type(source).__name__} into {type(target).__name__}.")
    shapes = [[tuple(parameter.shape) for parameter in optimized(each)] for each in (target, source)]
    if shapes[0] != shapes[1]:
        raise TillerError(f"The optimisers' parameters differ in shape: {shapes[0]} and {shapes[1]}.")
    install_state(target, [source.state.get(parameter, {}) for parameter in optimized(source)])


def optimized(optimizer: Optimizer) -> list[Tensor]:
    """The parameters of every group, in order."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def install_state(optimizer: Optimizer, states: Iterable[Mapping[str, Any]]) -> None:
    """Replace the optimiser's state with copies of `states`, one per parameter in order."""

    def own(slot: str, value: Any, parameter: Tensor) -> Any:
        if isinstance(value, Tensor) and value.shape == parameter.shape and slot != "step":
            # Fused kernels walk raw memory, so a moment must be laid out like its parameter.
            return torch.empty_like(parameter).copy_(value.detach())
        if isinstance(value, Tensor):
            return value.detach().to("cpu", copy=True)
        return copy.deepcopy(value)

    packed = optimizer.state_dict()
    packed["state"] = {
        index: {slot: own(slot, value, parameter) for slot, value in state.items()}
        for index, (parameter, state) in enumerate(zip(optimized(optimizer), states, strict=True))
        if state
    }
    optimizer.load_state_dict(packed)  # it knows which device each optimiser wants its step count on


def joint_norm(tensors: list[Tensor]) -> Tensor:
    """The L2 norm of all the tensors taken as one vector."""
    return torch.linalg.vector_norm(torch.stack(tuple(foreach.norms(tensors))))


def clip_factor(norm: Tensor, limit: float) -> Tensor:
    """min(1, limit / norm), which is 1 for a zero norm."""
    return (limit / norm).clamp_(max=1.0)
