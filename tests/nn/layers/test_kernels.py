import pytest
import torch

from tiller import nn
from tiller.core import TillerError
from tiller.nn.layers import kernels

BF16 = kernels.Kernel(torch.bfloat16, is_rounded=True)


def reference(net, x):
    """The network written out in float64, for plain autograd."""
    x = x.double()
    for i, layer in enumerate(net.layers):
        x = (net.activation(x) if i else x) @ layer.weight.double().mT + layer.bias.double().unsqueeze(-2)
    return x


def gradients(output, net, x):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return torch.autograd.grad((output * weights).sum(), [x, *net.parameters()])


def on(kernel, net):
    nn.use_kernel(net, kernel)
    return net


@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(17, 6, 96), (1, 1, 70), (64, 64, 1)])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
def test_outputs_and_gradients_match_plain_autograd(members, inputs, outputs, rows, activation):
    torch.manual_seed(0)
    net = on(kernels.Kernel(), nn.MLP(inputs, outputs, (64, 80), members=members, activation=activation))
    x = torch.randn(rows, inputs, requires_grad=True)
    fast, plain = net(x), reference(net, x)
    torch.testing.assert_close(fast, plain.float())
    with torch.no_grad():
        assert torch.equal(net(x), fast)
    torch.testing.assert_close(gradients(fast, net, x), gradients(plain, net, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kernel", [kernels.Kernel(torch.bfloat16), BF16], ids=str)
def test_bf16_is_close_and_keeps_float32_weights_outputs_and_gradients(kernel):
    torch.manual_seed(0)
    net, x = on(kernel, nn.MLP(17, 6, (64, 64))), torch.randn(128, 17, requires_grad=True)
    fast, plain = net(x), reference(net, x)
    assert fast.dtype == torch.float32
    assert 1e-5 < (fast - plain).abs().max() < 1e-2
    for ours, theirs in zip(gradients(fast, net, x), gradients(plain, net, x), strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("hidden", [(128,), (32, 32)])
def test_bf16_leaves_input_output_and_narrow_layers_alone(hidden):
    net, x = on(BF16, nn.MLP(128, 128, hidden)), torch.randn(8, 128)
    torch.testing.assert_close(net(x), reference(net, x).float())


def test_eval_mode_is_plain_float32():
    net, x = on(BF16, nn.MLP(4, 2, (64, 64))).eval(), torch.randn(8, 4)
    torch.testing.assert_close(net(x), reference(net, x).float())


@pytest.mark.parametrize(
    ("name", "capability", "bf16", "precision", "expected"),
    [
        ("AMD EPYC", "AVX2", False, "auto", "fp32"),
        ("AMD EPYC", "AVX2", True, "auto", "fp32"),
        ("AMD EPYC", "AVX2", False, "bf16", "rounded-bf16"),
        ("AMD EPYC", "AVX512", True, "auto", "bf16"),
        ("AMD EPYC", "AVX512", True, "fp32", "fp32"),
        ("Intel Xeon", "AVX512", False, "auto", "fp32"),
        ("Apple M2", "DEFAULT", False, "auto", "fp32"),
    ],
)
def test_the_choice_follows_the_processor(monkeypatch, name, capability, bf16, precision, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_bf16": bf16})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert str(nn.choose_kernel(precision)) == expected


def test_an_unknown_precision_is_refused():
    with pytest.raises(TillerError, match="'fp16' is not a precision"):
        nn.choose_kernel("fp16")


def test_a_transformer_in_bf16_is_close_to_itself_in_float32():
    torch.manual_seed(0)
    net, x = nn.CausalTransformer(64, 2, heads=2), torch.randn(4, 9, 64, requires_grad=True)
    plain = net(x)
    fast = on(BF16, net)(x)
    assert fast.dtype == torch.float32
    assert 1e-4 < (fast - plain).abs().max() < 0.03
    ours, theirs = (torch.cat([each.flatten() for each in gradients(y, net, x)]) for y in (fast, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
