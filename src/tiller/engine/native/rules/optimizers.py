"""Adam's step, as one pass in place over each parameter."""

from typing import Any

import torch

from tiller.engine.native.builder import Arguments, Builder, require, rule


@rule("_fused_adamw")
def _adamw(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(not any(given[name] for name in ("amsgrad", "maximize", "grad_scale", "found_inf")) and not results[0])
    lists = (given[name] for name in ("self", "grads", "exp_avgs", "exp_avg_sqs", "state_steps"))
    beta1, beta2 = given["beta1"], given["beta2"]
    for weight, grad, mean, square, step in zip(*lists, strict=True):
        require(weight.dtype != torch.bfloat16)
        size, scale, kept = (build.temporary((), weight.dtype) for _ in range(3))
        count = build.assign(build.temporary((), torch.float64), "step", step=step)
        rate = given["lr"]
        build.assign(size, "rate / (1 - Pow(beta, count))", torch.float64, rate=rate, beta=beta1, count=count)
        build.assign(scale, "1 / Sqrt(1 - Pow(beta, count))", torch.float64, beta=beta2, count=count)
        build.assign(kept, "1 - rate * decay", torch.float64, rate=rate, decay=given["weight_decay"])
        build.assign(mean, "mean + share * (grad - mean)", mean=mean, grad=grad, share=1 - beta1)
        build.assign(
            square, "beta * square + share * grad * grad", square=square, grad=grad, beta=beta2, share=1 - beta2
        )
        # The moments of a dead unit would stay subnormal for ever, and many processors are slow with those.
        for moment in (mean, square):
            build.assign(moment, "Abs(x) < tiny ? 0 : x", x=moment, tiny=torch.finfo(weight.dtype).tiny)
        scalars = {"size": size, "scale": scale, "kept": kept, "eps": given["eps"]}
        formula = "weight * kept - size * mean / (Sqrt(square) * scale + eps)"
        build.assign(weight, formula, weight=weight, mean=mean, square=square, **scalars)


@rule("_fused_adam")
def _adam(build: Builder, given: Arguments, results: list[Any]) -> None:
    require(given["weight_decay"] == 0)
    _adamw(build, given, results)
