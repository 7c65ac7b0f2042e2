from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn

from tiller.optim import Bundle, adam, find_modules, find_parameters, make_target, uncovered_parameters


def parameter():
    return nn.Parameter(torch.zeros(1))


def paths(obj):
    return sorted(path for path, _ in find_parameters(obj))


@dataclass(slots=True)
class Slotted:
    value: object


def test_finds_parameters_in_any_container_and_those_a_module_did_not_register():
    net = nn.Linear(1, 1, bias=False)
    net.forgotten = [parameter()]
    agent = SimpleNamespace(net=net, table={"a": (parameter(),)}, slots=Slotted(parameter()), plain=torch.zeros(1))
    agent.unset = Slotted.__new__(Slotted)
    assert paths(agent) == ["net.forgotten.0", "net.weight", "slots.value", "table.a.0"]
    assert dict(find_parameters(agent))["net.weight"] is net.weight


def test_cycles_and_aliases_give_each_once_by_its_public_path():
    net = nn.Linear(1, 1, bias=False)
    agent = SimpleNamespace(_cache=net.weight, deep=[[net]], net=net)
    agent.itself = net.owner = agent
    assert paths(agent) == ["net.weight"]


def test_no_code_of_the_object_runs():
    ran = []

    class Wary(dict):
        expensive = __class__ = property(lambda self: ran.append("property"))

        def __getattr__(self, name):
            ran.append(name)

        def items(self):
            ran.append("items")

    assert (paths(Wary(weight=parameter())), ran) == (["weight"], [])


def test_a_long_chain_does_not_overflow_the_stack():
    chain = parameter()
    for _ in range(3000):
        chain = [chain]
    assert len(find_parameters(chain)) == 1


def test_find_modules_gives_each_once():
    inner, bundled, bound = nn.Linear(1, 1), nn.ReLU(), nn.Tanh()
    outer = nn.Sequential(inner, inner)
    agent = SimpleNamespace(net=outer, bundle=Bundle(a=outer, b=bundled), call=partial(bound.forward), library=torch)
    assert sorted(map(id, find_modules(agent))) == sorted(map(id, [inner, bundled, bound, outer]))
    assert find_modules(outer) == [outer, inner]


def test_uncovered_names_only_trainable_parameters_without_an_optimizer():
    net = nn.Linear(1, 1)
    agent = SimpleNamespace(net=net, target=make_target(net), alpha=parameter(), optimizers=[adam([net.weight], 0.1)])
    assert uncovered_parameters(agent) == ["alpha", "net.bias"]
    agent.optimizers.append(adam([agent.alpha, net.bias], 0.1))
    assert uncovered_parameters(agent) == []
