"""Values worked out in float64, independently of Tiller. `vectors.json` also states each operation's convention."""

import json
from pathlib import Path
from unittest import mock

import pytest
import torch

from tiller import ops, optim
from tiller.core.runtime.periodic import report_interval
from tiller.core.specs import Box, Discrete
from tiller.nn.distributions import TanhNormal
from tiller.nn.noise import OrnsteinUhlenbeckNoise

FILE = json.loads(Path(__file__).with_name("vectors.json").read_text())
FLAGS = {"done", "terminated", "truncated", "mask"}
PLAIN_LISTS = {"steps", "betas"}
NO_ABSOLUTE_TOLERANCE = {"symlog", "symexp", "linear_decay", "warmup"}


def with_slope(function, x):
    y = function(x.requires_grad_())
    return {"y": y, "grad": torch.autograd.grad(y.sum(), x)[0]}


def two_hot_encode(x, low, high, bins):
    return {"probs": ops.two_hot_encode(x, ops.two_hot_bins(low, high, bins, dtype=x.dtype))}


def two_hot_decode(probs, low, high):
    return {"x": ops.two_hot_decode(probs, ops.two_hot_bins(low, high, probs.shape[-1], dtype=probs.dtype))}


def target_update(source0, target0, sources, **settings):
    source, target = sources.new_tensor(source0), sources.new_tensor(target0)
    update, targets = optim.TargetUpdater(target, source, **settings), []
    for value in sources:
        source.copy_(value)
        update()
        targets.append(target.clone())
    return {"targets": torch.stack(targets)}


def linear_decay(steps, total_steps, initial, floor_factor):
    return {"values": [initial * optim.linear_decay(step, total_steps, floor_factor) for step in steps]}


def warmup(steps, warmup_steps, base):
    return {"values": [base * optim.warmup(step, warmup_steps) for step in steps]}


def target_entropy(num_actions, portion, min_entropy):
    return {"entropy": ops.target_entropy(Discrete(num_actions), portion=portion, floor=min_entropy)}


def ornstein_uhlenbeck(x0, normals, **settings):
    noise, states, outputs = OrnsteinUhlenbeckNoise(Box(()), dtype=normals.dtype, **settings), [], []
    noise.state.fill_(x0)
    with mock.patch("torch.randn", side_effect=normals.split(1)):
        for _ in normals:
            outputs.append(noise())
            states.append(noise.state.clone())
    return {"states": torch.cat(states), "outputs": torch.stack(outputs)}


def lamb(params, grads, **settings):
    weights, history = [torch.nn.Parameter(row.clone()) for row in params], []
    optimiser = optim.Lamb(weights, **settings)
    for step in grads:
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = gradient
        optimiser.step()
        history.append(torch.stack(weights))
    return {"params": torch.stack(history)}


def tanh_normal_log_prob(action=None, pre_tanh=None, **parameters):
    normal = TanhNormal(**parameters)
    return {"log_prob": normal.log_prob(action) if pre_tanh is None else normal.log_prob_pre_tanh(pre_tanh)}


OPERATIONS = {
    "symlog": lambda x: with_slope(ops.symlog, x),
    "symexp": lambda x: with_slope(ops.symexp, x),
    "two_hot_encode": two_hot_encode,
    "two_hot_decode": two_hot_decode,
    "lambda_return": lambda **inputs: {"returns": ops.lambda_return(**inputs)},
    "returns_to_go": lambda **inputs: {"returns": ops.returns_to_go(**inputs)},
    "n_step_return": lambda **inputs: ops.n_step_return(**inputs)._asdict(),
    "gae": lambda **inputs: ops.gae(**inputs)._asdict(),
    "masked_softmax": lambda **inputs: {"probs": ops.masked_softmax(**inputs)},
    "target_update": target_update,
    "linear_decay": linear_decay,
    "warmup": warmup,
    "target_entropy": target_entropy,
    "logging_interval": lambda calls, iterations=None, **rest: {"interval": report_interval(iterations, calls, **rest)},
    "ou_mean_reverting": ornstein_uhlenbeck,
    "ou_damped": lambda damping, stddev, **rest: ornstein_uhlenbeck(theta=damping, sigma=stddev, **rest),
    "geglu": lambda x: {"y": ops.geglu(x)},
    "lamb": lamb,
    "tanh_normal_log_prob": tanh_normal_log_prob,
}


@pytest.mark.parametrize("precision", ["float64", "float32"])
@pytest.mark.parametrize("vector", FILE["vectors"], ids=lambda vector: vector["id"])
def test_vector(vector, precision):
    dtype, inputs = getattr(torch, precision), dict(vector["inputs"])
    for name, value in inputs.items():
        if isinstance(value, list) and name not in PLAIN_LISTS:
            inputs[name] = torch.tensor(value, dtype=torch.bool if name in FLAGS else dtype)
    tolerance = FILE["tolerance"][precision] | ({"atol": 0} if vector["op"] in NO_ABSOLUTE_TOLERANCE else {})
    results = OPERATIONS[vector["op"]](**inputs)
    for name, expected in vector["expected"].items():
        result = results[name]
        if name in ("steps", "interval"):
            assert torch.as_tensor(result).tolist() == expected
        elif isinstance(result, torch.Tensor):
            torch.testing.assert_close(result, torch.tensor(expected, dtype=dtype), **tolerance)
        else:
            torch.testing.assert_close(result, expected, **tolerance)
