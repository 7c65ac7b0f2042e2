"""The LAMB optimiser."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam as adam_step

from tiller.core.errors import TillerError
from tiller.optim._foreach import foreach
from tiller.optim.optimizers import clip_factor, joint_norm, optimized

_CPU_CHUNK = 2**17  # elements


class Lamb(Optimizer):
    """Adam with each tensor's step scaled to the size of its weights (You et al., 2020).

    With Adam's bias-corrected moments m and v, for each tensor w:

        u = m / (sqrt(v) + eps) + weight_decay * w
        w -= lr * trust * u,  where trust = |w| / |u|, or 1 if either L2 norm is 0

    With `always_adapt=False`, trust is 1 in groups without weight decay. `max_grad_norm` first divides the gradients
    of all groups by max(1, joint L2 norm / max_grad_norm). A step leaves `.grad` alone and reads nothing to the host.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        always_adapt: bool = True,
    ) -> None:
        for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise TillerError(f"{name} must not be negative, got {value}.")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise TillerError(f"betas must be two numbers in [0, 1), got {betas}.")
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise TillerError(f"max_grad_norm must be positive, or None for no clipping, got {max_grad_norm}.")
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "always_adapt": always_adapt}
        # "fused" tells torch's `load_state_dict` to put the step counts on the parameters' device.
        super().__init__(params, {**settings, "max_grad_norm": max_grad_norm, "fused": True})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. Returns what `closure` does, if given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            gradients = [parameter.grad for parameter in optimized(self) if parameter.grad is not None]
            if any(gradient.is_sparse for gradient in gradients):
                raise TillerError("LAMB does not take sparse gradients.")
            limit = self.defaults["max_grad_norm"]
            factor = clip_factor(joint_norm(gradients), limit) if gradients and limit is not None else None
            for group in self.param_groups:
                for weights in _chunks(parameter for parameter in group["params"] if parameter.grad is not None):
                    self._update(group, weights, factor)
        return loss

    def _update(self, group: dict[str, Any], weights: list[Any], factor: Tensor | None) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = weight.new_zeros((), dtype=torch.float32)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
        gradients = [_laid_out_like(weight, weight.grad) for weight in weights]
        updates = list(foreach.scale(weights, group["weight_decay"]))
        # A fused Adam step of rate -1 adds m / (sqrt(v) + eps) to `updates`, and moves both moments, in one pass.
        adam_step(
            updates,
            gradients if factor is None else list(foreach.scale(gradients, factor)),
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=-1.0,
            weight_decay=0.0,
            eps=group["eps"],
            maximize=False,
        )
        if group["always_adapt"] or group["weight_decay"]:
            weight_norms, update_norms = torch.stack(tuple(foreach.norms(weights + updates))).chunk(2)
            trust = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
        else:
            trust = weights[0].new_ones(len(weights))
        foreach.addcmul_(weights, updates, list((trust * -group["lr"]).unbind()))


def _chunks(weights: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Runs of weights to update together: all of them on a GPU, and on a CPU few enough to stay in cache."""
    chunk, size = [], 0
    for weight in weights:
        chunk.append(weight)
        size += weight.numel()
        if weight.is_cpu and size >= _CPU_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _laid_out_like(weight: Tensor, gradient: Tensor) -> Tensor:
    # Fused kernels walk raw memory. Autograd matches the layouts, but a gradient set by hand may not.
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)
