from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tiller.core.errors import TillerError
from tiller.core.runtime.periodic import Periodic
from tiller.optim import Bundle, Lamb, Scheduler, TargetUpdater, adam, make_target, minimize, warmup

assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


class Learner:
    """A little of everything that an agent saves."""

    def __init__(self, seed, optimizer=adam, scheduler=lambda each: Scheduler(each, lambda step: warmup(step, 9))):
        torch.manual_seed(seed)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
        self.net[0].weight = nn.Parameter(torch.randn(3, 4).T)  # not laid out as a file will hold it
        self.heads = [nn.Linear(4, 1), nn.Linear(4, 1)]
        self.alpha = nn.Parameter(torch.randn(()))
        self.target = make_target(self.net)
        self.optimizer = optimizer(Bundle(net=self.net, heads=self.heads, alpha=self.alpha).parameters(), 0.01)
        self.scheduler = scheduler(self.optimizer)
        self.updater = TargetUpdater(self.target, self.net, tau=0.3, period=2, delayed=True)
        self.shrink = Periodic(lambda: self.alpha.detach().mul_(0.5), 2)
        self.generator = torch.Generator().manual_seed(seed)
        self.bundle = Bundle(**vars(self), absent=None)

    def train(self, steps):
        for _ in range(steps):
            x = torch.randn(5, 3, generator=self.generator)
            head = self.heads[self.shrink.calls >= 4]  # the second has no optimiser state at first
            minimize((head(self.net(x) * self.target(x)) - self.alpha).square().mean(), self.optimizer)
            self.scheduler.step()
            self.updater()
            self.shrink()
        return self

    def snapshot(self):
        return safetensors.torch.load(safetensors.torch.save(self.bundle.state_dict()))


@pytest.mark.parametrize("before", [0, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": Lamb},
        {"optimizer": partial(torch.optim.SGD, momentum=0.9)},
        {"optimizer": torch.optim.NAdam},
        {"optimizer": torch.optim.Adafactor},
        {"scheduler": partial(torch.optim.lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.9**step)},
        {"scheduler": partial(torch.optim.lr_scheduler.MultiStepLR, milestones=[2, 4])},
    ],
)
def test_training_continues_bit_for_bit_and_shares_no_storage(options, before):
    original, resumed = Learner(0, **options).train(before), Learner(1, **options)
    saved = original.snapshot()
    resumed.bundle.load_state_dict(saved)
    resumed.train(4)
    assert_same(saved, original.snapshot())
    assert_same(resumed.snapshot(), original.train(4).snapshot())


def test_loading_rewinds_a_bundle_that_went_on():
    learner = Learner(0).train(2)
    saved = learner.snapshot()
    learner.train(4).bundle.load_state_dict(saved)
    assert_same(learner.snapshot(), saved)


def test_names_follow_parameters_and_not_order_or_compilation():
    def state(wrap, order):
        policy, alpha = nn.ModuleDict({"net": nn.Linear(1, 1, bias=False)}), torch.ones((), requires_grad=True)
        optimizer = adam([policy.net.weight, alpha][::order], 0.1)
        minimize(policy.net.weight * alpha, optimizer)
        parts = {"policy": wrap(policy), "alphas": [alpha], "optimizer": optimizer, "same": policy.net}
        bundle = Bundle(**dict(list(parts.items())[::order]))
        bundle.load_state_dict(bundle.state_dict())
        return set(bundle.state_dict())

    owners, slots = ("policy.net.weight", "alphas.0"), ("step", "exp_avg", "exp_avg_sq")
    moments = {f"optimizer.{owner}.{slot}" for owner in owners for slot in slots}
    assert state(lambda module: module, 1) == {*owners, *moments, "same.weight", "optimizer.entries"}
    assert state(partial(torch.compile, backend="eager"), -1) == state(lambda module: module, 1)


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("net.0.bias", None, "Missing"),
        ("scheduler.steps", None, "Missing"),
        ("optimizer.entries", None, "Missing"),
        ("optimizer.net.0.bias.exp_avg", None, "Missing"),
        ("net.9.bias", torch.zeros(1), "Unexpected"),
        ("optimizer.net.9.bias.step", torch.zeros(()), "Unexpected"),
        ("optimizer.alpha.speed", torch.zeros(()), "Unexpected"),
        ("alpha", torch.zeros(1), "Wrong shape"),
        ("optimizer.net.0.bias.exp_avg", torch.zeros(1), "Wrong shape"),
    ],
)
def test_a_misfit_is_named_and_nothing_is_loaded(key, value, fault):
    saved = {name: each for name, each in (Learner(0).train(5).snapshot() | {key: value}).items() if each is not None}
    learner = Learner(1)
    with pytest.raises(TillerError, match=f"{fault}: {key}"):
        learner.bundle.load_state_dict(saved)
    assert_same(learner.snapshot(), Learner(1).snapshot())


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("device", ["cpu:0", "meta", "cuda:0"])
def test_state_moves_to_the_parts_device_and_hyperparameters_stay(device):
    if device == "cuda:0" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    source, net = nn.Linear(1, 1), nn.Linear(1, 1, device=device)
    first, second = torch.optim.Adam(source.parameters(), 0.1), torch.optim.Adam(net.parameters(), 0.5)
    minimize(source(torch.ones(1)), first)
    Bundle(net=net, optimizer=second).load_state_dict(Bundle(net=source, optimizer=first).state_dict())
    assert second.state[net.weight]["exp_avg"].device == net.weight.device
    assert (second.state[net.weight]["step"], second.param_groups[0]["lr"]) == (1, 0.5)


def test_any_stateful_object_round_trips_inside_a_nested_bundle():
    def holder(**state):
        return SimpleNamespace(state=state, state_dict=lambda: state, load_state_dict=state.update)

    first = holder(count=3, best=0.1, name="a", more={"mean": np.ones(2), "pair": (True, 2)}, noise=torch.ones(2))
    second = holder(count=0, best=0, name="a", more={"mean": np.zeros(2), "pair": (False, 0)}, noise=None)
    Bundle(team={"a": Bundle(part=second)}).load_state_dict(Bundle(team={"a": Bundle(part=first)}).state_dict())
    first.state["noise"].zero_()
    assert (second.state["count"], second.state["best"], second.state["more"]["pair"]) == (3, 0.1, (True, 2))
    assert second.state["noise"].tolist() == second.state["more"]["mean"].tolist() == [1, 1]
    with pytest.raises(TillerError, match=r"part\.thing"):
        Bundle(part=holder(thing=object())).state_dict()


def test_parts_that_would_not_be_saved_are_refused():
    with pytest.raises(TillerError, match="'rate'"):
        Bundle(rate=0.1)
    with pytest.raises(TillerError, match="in no part"):
        Bundle(optimizer=adam(nn.Linear(1, 1).parameters(), 0.1))
    with pytest.raises(TillerError, match="No part is named 'head'"):
        Learner(0).bundle.freeze("head")


def test_unfreeze_leaves_a_target_frozen():
    learner = Learner(0)
    watched = [learner.alpha, learner.heads[1].bias, learner.target[0].bias]
    learner.bundle.freeze()
    learner.bundle.freeze()
    assert [each.requires_grad for each in watched] == [False, False, False]
    learner.bundle.unfreeze("heads")
    assert [each.requires_grad for each in watched] == [False, True, False]
    learner.bundle.unfreeze()
    assert [each.requires_grad for each in watched] == [True, True, False]


def test_modes_are_restored_for_each_submodule_even_after_an_error():
    net = nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    bundle = Bundle(net=net)

    def modes():
        return [module.training for module in net.modules()]

    evaluating = bundle.eval_mode()(modes)
    assert evaluating() == evaluating() == [False] * 3
    with pytest.raises(KeyError), bundle.train_mode():
        assert modes() == [True] * 3
        raise KeyError
    assert modes() == [True, True, False]


def test_reset_optimizers():
    learner = Learner(0).train(1)
    learner.bundle.reset_optimizers()
    assert [key for key in learner.snapshot() if key.startswith("optimizer")] == ["optimizer.entries"]
