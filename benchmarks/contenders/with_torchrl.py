"""TorchRL's losses, timed as a bare loop of sampling and updating, eager or compiled."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl import modules, objectives
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

from contenders import ACTIONS, OBSERVATIONS, STEPS, calls, logged


def mlp(inputs: int, outputs: int) -> torch.nn.Module:
    return modules.MLP(inputs, outputs, num_cells=[256, 256], activation_class=torch.nn.ReLU)


def learning(update: Callable[[Any], None], rows: TensorDict, batch: int, budget: int, compiled: bool) -> float:
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(len(rows)), batch_size=batch)
    buffer.extend(rows)
    update(buffer.sample())  # The optimiser makes its state, which would otherwise be compiled for twice.
    step = torch.compile(update) if compiled else update
    return calls(lambda: step(buffer.sample()), budget)


def iql(budget: int, compiled: bool) -> float:
    net = torch.nn.Sequential(mlp(OBSERVATIONS, 2 * ACTIONS), NormalParamExtractor())
    parameters = TensorDictModule(net, ["observation"], ["loc", "scale"])
    actor = modules.ProbabilisticActor(parameters, ["loc", "scale"], distribution_class=modules.TanhNormal)
    critic = modules.ValueOperator(mlp(OBSERVATIONS + ACTIONS, 1), ["observation", "action"])
    loss = objectives.IQLLoss(actor, critic, modules.ValueOperator(mlp(OBSERVATIONS, 1)), loss_function="l2")
    loss.make_value_estimator(gamma=0.99)
    targets, optimizer = objectives.SoftUpdate(loss, tau=0.005), torch.optim.Adam(loss.parameters(), 3e-4, fused=True)

    def update(batch: TensorDict) -> None:
        losses = loss(batch)
        (losses["loss_actor"] + losses["loss_qvalue"] + losses["loss_value"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        targets.step()

    observation, action, reward, done, _ = map(torch.from_numpy, logged().values())
    outcome = {"reward": reward[:, None], "done": done[:, None], "terminated": done[:, None]}
    rows = {"observation": observation, "action": action, "next": {"observation": observation.roll(-1, 0), **outcome}}
    return learning(update, TensorDict(rows, STEPS), 256, budget, compiled)


def dt(budget: int, compiled: bool) -> float:
    sizes = modules.DecisionTransformer.DTConfig(n_embd=128, n_layer=3, n_head=1, n_inner=512, n_positions=60)
    net = TensorDictModule(
        modules.DTActor(OBSERVATIONS, ACTIONS, sizes), ["observation", "action_in", "return_to_go"], ["param"]
    )
    loss = objectives.DTLoss(
        modules.ProbabilisticActor(
            net, ["param"], distribution_class=modules.TanhDelta, distribution_kwargs={"safe": False}
        )
    )
    optimizer = torch.optim.AdamW(loss.parameters(), 1e-4, weight_decay=1e-4, fused=True)

    def update(batch: TensorDict) -> None:
        loss(batch)["loss"].backward()
        torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()

    # Windows that are cut beforehand, which is the cheapest way to sample them.
    observation, action, reward, *_ = (torch.from_numpy(column).unflatten(0, (-1, 20)) for column in logged().values())
    rows = {"observation": observation, "action": action, "action_in": action, "return_to_go": reward[..., None]}
    return learning(update, TensorDict(rows, len(reward)), 64, budget, compiled)
