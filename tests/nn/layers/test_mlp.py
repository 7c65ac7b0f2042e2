import pytest
import torch
from torch.nn import functional

from tiller import nn


def member(net, i, x, activation):
    for depth, layer in enumerate(net.layers):
        x = functional.linear(x, layer.weight[i], layer.bias[i])
        if depth < len(net.layers) - 1:
            if net.norms:
                x = functional.layer_norm(x, x.shape[-1:], net.norms[depth].weight[i], net.norms[depth].bias[i])
            x = activation(x)
    return x


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("activation", "layer_norm"), [(torch.relu, False), (torch.relu, True), (torch.tanh, False)])
@pytest.mark.parametrize("lead", [(), (5,), (2, 3)])
def test_an_ensemble_is_its_members_side_by_side(fast, activation, layer_norm, lead):
    torch.manual_seed(0)
    net = nn.MLP(4, 2, (8, 6), members=3, activation=activation, layer_norm=layer_norm)
    nn.use_kernel(net, nn.choose_kernel("fp32") if fast else None)
    for weight in net.norms.parameters():
        torch.nn.init.normal_(weight)
    shared, own = torch.randn(*lead, 4), torch.randn(3, *lead, 4)
    expected = torch.stack([member(net, i, shared, activation) for i in range(3)])
    torch.testing.assert_close(net(shared), expected)
    torch.testing.assert_close(net(shared, subset=torch.tensor([2, 0])), expected[[2, 0]])
    torch.testing.assert_close(net(shared, subset=slice(1)), expected[:1])
    torch.testing.assert_close(net(own, per_member=True)[1], member(net, 1, own[1], activation))


def test_a_known_network_gives_a_known_value():
    net = nn.MLP(1, 1, (2,))
    weights = {"0.weight": [[1.0], [-1.0]], "0.bias": [0.0, 1.0], "1.weight": [[2.0, 3.0]], "1.bias": [0.5]}
    net.layers.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    assert net(torch.tensor([[2.0], [-2.0]])).tolist() == [[4.5], [9.5]]


def test_gradcheck_and_one_graph():
    torch.manual_seed(0)
    net = nn.MLP(3, 2, (4,), members=2, layer_norm=True)
    nn.use_kernel(net, nn.choose_kernel("fp32"))
    x = torch.randn(5, 3)
    torch.testing.assert_close(torch.compile(net, fullgraph=True, backend="aot_eager")(x), net(x))
    assert torch.autograd.gradcheck(net.double(), x.double().requires_grad_())
