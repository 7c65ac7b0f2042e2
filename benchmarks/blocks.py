"""Time the building blocks against plain loops, TorchRL and d3rlpy: `.venv-bench/bin/python benchmarks/blocks.py`.

One thread. Contenders take turns, and a ratio is the median over the rounds of their time divided by Tiller's, so
above 1 means that Tiller is faster. Results are checked to be equal before anything is timed.
"""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from d3rlpy.algos import ConstantEpsilonGreedy
from d3rlpy.torch_utility import soft_sync
from tensordict import TensorDict
from torch import Tensor, nn
from torchrl.data import Categorical
from torchrl.modules import EGreedyModule
from torchrl.modules.models import model_based
from torchrl.objectives import LossModule, SoftUpdate
from torchrl.objectives.value import functional as torchrl_values

from tiller import ops, optim
from tiller.nn.distributions import TwoHot

ROUNDS, TURN_SECONDS = 15, 0.01
GAMMA, LAM, TAU = 0.99, 0.95, 0.005
Contenders = dict[str, Callable[[], Any]]  # Tiller comes first
Cases = Iterator[tuple[str, Contenders]]


class TorchRLLoss(LossModule):
    """TorchRL keeps target parameters inside a loss, and wants them declared."""

    net: nn.Module
    net_params: TensorDict
    target_net_params: TensorDict


def network(width: int) -> nn.Module:
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(width, width), nn.ReLU())))


def check_equal(results: list[Any]) -> None:
    for result in results[1:]:
        torch.testing.assert_close(torch.as_tensor(result).squeeze(), results[0].squeeze(), rtol=1e-4, atol=1e-4)


def checked(contenders: Contenders) -> Contenders:
    check_equal([run() for run in contenders.values()])
    return contenders


@torch.no_grad()
def loop_update(target: nn.Module, source: nn.Module) -> None:
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        ours.copy_(TAU * theirs + (1 - TAU) * ours)


def target_updates(width: int) -> Cases:
    source, start = network(width), network(width)
    for name in ("TargetUpdater", "soft_update"):
        targets = [optim.make_target(start) for _ in range(3)]
        loss = TorchRLLoss()
        loss.convert_to_functional(source, "net", create_target_params=True)
        torchrl_updater = SoftUpdate(loss, tau=TAU)
        torchrl_target = [loss.target_net_params[tuple(key.split("."))] for key, _ in start.named_parameters()]
        optim.hard_update(torchrl_target, start.parameters())
        updater = optim.TargetUpdater(targets[0], source, tau=TAU, init_copy=False)
        contenders: Contenders = {
            "Tiller": updater if name == "TargetUpdater" else partial(optim.soft_update, targets[0], source, TAU),
            "loop": partial(loop_update, targets[1], source),
            "d3rlpy": partial(soft_sync, targets[2], source, TAU),
            "TorchRL": torchrl_updater.step,
        }
        for update in [*contenders.values()] * 20:
            update()
        weights = [*(target.parameters() for target in targets), torchrl_target]
        check_equal([nn.utils.parameters_to_vector(each) for each in weights])
        yield f"{name}, 12 layers of {width}", contenders


def loop_sum(terms: Tensor, discounts: Tensor, last: Tensor | float = 0.0) -> Tensor:
    """The usual backward loop over time, on the whole batch at once."""
    sums = []
    for term, discount in zip(terms.unbind(-1)[::-1], discounts.unbind(-1)[::-1], strict=True):
        sums.append(last := term + discount * last)
    return torch.stack(sums[::-1], -1)


def returns(batch: int, length: int) -> Cases:
    rewards, values, after = torch.randn(3, batch, length)
    done = torch.rand(batch, length) < 0.02
    truncated, continues = torch.zeros_like(done), GAMMA * ~done
    r, v, a, d = (x.unsqueeze(-1) for x in (rewards, values, after, done))
    gae: Contenders = {
        "Tiller": lambda: ops.gae(rewards, values, after, done, truncated, gamma=GAMMA, lam=LAM).advantages,
        "loop": lambda: loop_sum(rewards + GAMMA * ~done * after - values, GAMMA * LAM * ~(done | truncated)),
        "TorchRL": lambda: torchrl_values.generalized_advantage_estimate(GAMMA, LAM, v, a, r, d, d)[0],
        "TorchRL vec": lambda: torchrl_values.vec_generalized_advantage_estimate(GAMMA, LAM, v, a, r, d, d)[0],
    }
    lambda_return: Contenders = {
        "Tiller": lambda: ops.lambda_return(rewards, after, continues, lam=LAM),
        "loop": lambda: loop_sum(rewards + (1 - LAM) * continues * after, LAM * continues, after[:, -1]),
        "TorchRL": lambda: torchrl_values.td_lambda_return_estimate(GAMMA, LAM, a, r, d, d),
        "TorchRL vec": lambda: torchrl_values.vec_td_lambda_return_estimate(GAMMA, LAM, a, r, d, d),
    }
    to_go: Contenders = {
        "Tiller": lambda: ops.returns_to_go(rewards, done, gamma=GAMMA),
        "loop": lambda: loop_sum(rewards, GAMMA * ~done),
        "TorchRL": lambda: torchrl_values.reward2go(r, d, GAMMA),
    }
    for name, contenders in (("gae", gae), ("lambda_return", lambda_return), ("returns_to_go", to_go)):
        yield f"{name}, {batch} x {length} steps", checked(contenders)


def loop_two_hot(values: Tensor, bins: Tensor) -> Tensor:
    weights, points = torch.zeros(len(values), len(bins)), bins.tolist()
    for row, value in enumerate(values.tolist()):
        k = next(k for k, point in enumerate(points[1:]) if value <= point)
        share = (value - points[k]) / (points[k + 1] - points[k])
        weights[row, k], weights[row, k + 1] = 1 - share, share
    return weights


def two_hot() -> Cases:
    values, bins = 10 * torch.randn(1024), ops.two_hot_bins(-20, 20, 255, spacing="symexp")
    logits = torch.randn(1024, 255) - 2 * ops.symlog(bins).abs()
    encode: Contenders = {
        "Tiller": lambda: ops.two_hot_encode(values, bins),
        "loop": lambda: loop_two_hot(values, bins),
        "TorchRL": lambda: model_based.two_hot_encode(values, bins),
    }
    log_prob: Contenders = {
        "Tiller": lambda: TwoHot(logits, bins).log_prob(values),
        "loop": lambda: (loop_two_hot(values, bins) * logits.log_softmax(-1)).sum(-1),
        "TorchRL": lambda: -model_based.two_hot_cross_entropy(logits, values, bins),
    }
    mean: Contenders = {
        "Tiller": lambda: TwoHot(logits, bins).mean,
        "loop": lambda: torch.stack([row.softmax(-1) @ bins for row in logits]),
        "TorchRL": lambda: model_based.two_hot_decode(logits, bins),
    }
    for name, contenders in (("two_hot_encode", encode), ("TwoHot.log_prob", log_prob), ("TwoHot.mean", mean)):
        yield f"{name}, 1024 x 255 bins", checked(contenders)


def explorers(values: Tensor, epsilon: float) -> Contenders:
    rows, actions = values.shape
    module, explorer = EGreedyModule(Categorical(actions), epsilon, epsilon), ConstantEpsilonGreedy(epsilon)
    # As in d3rlpy's own agents, the greedy action is torch's argmax, brought to NumPy.
    agent = SimpleNamespace(action_size=actions, predict=lambda x: x.argmax(dim=1).cpu().detach().numpy())
    return {
        "Tiller": lambda: ops.epsilon_greedy(values, epsilon),
        "loop": lambda: torch.stack(
            [torch.randint(actions, ()) if torch.rand(()) < epsilon else row.argmax() for row in values]
        ),
        "d3rlpy": lambda: explorer.sample(agent, values, 0),
        "TorchRL": lambda: module(TensorDict({"action": values.argmax(-1)}, [rows]))["action"],
    }


def epsilon_greedy(rows: int) -> Cases:
    values = torch.randn(rows, 18)
    checked(explorers(values, 0.0))  # they draw differently, so only the greedy choices can be equal
    yield f"epsilon_greedy, {rows} x 18 actions", explorers(values, 0.1)


def loop_lamb(weights: list[Any], lr: float, weight_decay: float) -> Iterator[None]:
    moments, step = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in weights], 0
    while step := step + 1:
        for weight, (m, v) in zip(weights, moments, strict=True):
            m.lerp_(weight.grad, 0.1)
            v.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
            update = m / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8) + weight_decay * weight.data
            weight.data.sub_(update, alpha=lr * float(weight.data.norm() / update.norm()))
        yield


def lamb(width: int) -> Cases:
    ours = list(network(width).parameters())
    theirs = copy.deepcopy(ours)
    for first, second in zip(ours, theirs, strict=True):
        first.grad = second.grad = torch.randn_like(first)
    contenders: Contenders = {
        "Tiller": optim.Lamb(ours, 0.01, weight_decay=0.01).step,
        "loop": partial(next, loop_lamb(theirs, 0.01, 0.01)),
    }
    for step in [*contenders.values()] * 5:
        step()
    check_equal([nn.utils.parameters_to_vector(each) for each in (ours, theirs)])
    yield f"Lamb, 12 layers of {width}", contenders


def seconds(run: Callable[[], Any], calls: int) -> float:
    run()  # the previous contender has emptied the caches
    start = time.thread_time()
    for _ in range(calls):
        run()
    return (time.thread_time() - start) / calls


def race(contenders: Contenders) -> tuple[float, dict[str, float]]:
    """Tiller's median time for a call, and everyone's median ratio to it."""
    calls = {name: max(1, round(TURN_SECONDS / seconds(run, 1))) for name, run in contenders.items()}
    rounds = [{name: seconds(run, calls[name]) for name, run in contenders.items()} for _ in range(ROUNDS)]
    ratios = {name: statistics.median(times[name] / times["Tiller"] for times in rounds) for name in contenders}
    return statistics.median(times["Tiller"] for times in rounds), ratios


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    others = ["loop", "TorchRL", "TorchRL vec", "d3rlpy"]
    print(f"| Block | Tiller, microseconds | {' | '.join(others)} |\n|{'---|' * (len(others) + 2)}")
    for cases in (
        *(target_updates(64), target_updates(256)),
        *(returns(8, 256), returns(1024, 15)),  # a PPO rollout, and Dreamer's imagination
        two_hot(),
        *(epsilon_greedy(8), epsilon_greedy(1024)),
        *(lamb(64), lamb(256)),
    ):
        for title, contenders in cases:
            ours, ratios = race(contenders)
            cells = [f"{ratios[name]:.2f}x" if name in ratios else "" for name in others]
            print(f"| {title} | {1e6 * ours:.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
