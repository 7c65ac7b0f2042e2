import pytest
import torch

from tiller import nn
from tiller.core import TillerError
from tiller.nn.layers import kernels

FP32 = [kernels.Kernel(), kernels.Aten(), kernels.OneDnn()]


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
    if isinstance(kernel, kernels.OneDnn) and not (
        torch.backends.mkldnn.is_available()
        and (kernel.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        pytest.skip(f"this build of torch or this processor lacks {kernel}")
    assert kernels.works(kernel)
    nn.use_kernel(net, kernel)
    return net


@pytest.mark.parametrize("kernel", FP32, ids=str)
@pytest.mark.parametrize("members", [None, 3])
@pytest.mark.parametrize(("inputs", "outputs", "rows"), [(17, 6, 96), (1, 1, 70), (64, 64, 1)])
@pytest.mark.parametrize("activation", [torch.relu, torch.tanh])
def test_outputs_and_gradients_match_plain_autograd(kernel, members, inputs, outputs, rows, activation):
    torch.manual_seed(0)
    net = on(kernel, nn.MLP(inputs, outputs, (64, 80), members=members, activation=activation))
    x = torch.randn(rows, inputs, requires_grad=True)
    fast, plain = net(x), reference(net, x)
    assert "FastStack" in fast.grad_fn.name()
    torch.testing.assert_close(fast, plain.float())
    with torch.no_grad():
        assert torch.equal(net(x), fast)
    torch.testing.assert_close(gradients(fast, net, x), gradients(plain, net, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "kernel", [kind(torch.bfloat16) for kind in (kernels.Aten, kernels.OneDnn, kernels.Rounded)], ids=str
)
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
    net, x = on(kernels.Aten(torch.bfloat16), nn.MLP(128, 128, hidden)), torch.randn(8, 128)
    torch.testing.assert_close(net(x), reference(net, x).float())


def test_eval_mode_is_plain_float32():
    net, x = on(kernels.Aten(torch.bfloat16), nn.MLP(4, 2, (64, 64))).eval(), torch.randn(8, 4)
    torch.testing.assert_close(net(x), reference(net, x).float())


@pytest.mark.parametrize("kernel", FP32, ids=str)
def test_second_derivatives_match(kernel):
    torch.manual_seed(0)
    net, x = on(kernel, nn.MLP(3, 2, (8, 8))), torch.randn(5, 3)

    def curvature(output):
        first = torch.autograd.grad(output.tanh().sum(), list(net.parameters()), create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), list(net.parameters()))

    torch.testing.assert_close(curvature(net(x)), curvature(reference(net, x)), atol=1e-4, rtol=1e-4)


def test_frozen_weights_get_no_gradient_and_the_input_still_does():
    net, x = on(kernels.Aten(), nn.MLP(3, 2, (8,))).requires_grad_(False), torch.randn(5, 3, requires_grad=True)
    net(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(reference(net, x).sum(), x)[0])
    assert all(weight.grad is None for weight in net.parameters())


def test_a_weight_changed_before_the_backward_pass_is_an_error():
    net = on(kernels.Aten(), nn.MLP(3, 2, (8,)))
    loss = net(torch.randn(5, 3)).sum()
    with torch.no_grad():
        net.layers[1].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize(
    ("name", "capability", "bf16", "precision", "expected"),
    [
        ("AMD EPYC", "AVX2", False, "auto", "aten-fp32"),
        ("AMD EPYC", "AVX2", True, "auto", "aten-fp32"),
        ("AMD EPYC", "AVX2", False, "bf16", "rounded-bf16"),
        ("AMD EPYC", "AVX512", True, "auto", "onednn-bf16"),
        ("AMD EPYC", "AVX512", True, "fp32", "onednn-fp32"),
        ("Intel Xeon", "AVX512", False, "auto", "aten-fp32"),
        ("Apple M2", "DEFAULT", False, "auto", "aten-fp32"),
    ],
)
def test_the_choice_follows_the_processor(monkeypatch, name, capability, bf16, precision, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name, "avx512_bf16": bf16})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(kernels, "works", lambda kernel: True)
    assert str(nn.choose_kernel(precision)) == expected


def test_the_probe_rejects_a_wrong_or_missing_operator():
    class Wrong(kernels.Kernel):
        def matmul(self, left, right):
            return left @ right.mT

    class Missing(kernels.Kernel):
        def matmul(self, left, right):
            return torch.ops.mkldnn.no_such_operator(left, right)

    assert kernels.works(kernels.Aten())
    assert not kernels.works(Wrong())
    assert not kernels.works(Missing())


def test_an_unknown_precision_is_refused():
    with pytest.raises(TillerError, match="'fp16' is not a precision"):
        nn.choose_kernel("fp16")


def test_a_transformer_in_bf16_is_close_to_itself_in_float32():
    torch.manual_seed(0)
    net, x = nn.CausalTransformer(64, 2, heads=2), torch.randn(4, 9, 64, requires_grad=True)
    plain = net(x)
    fast = on(kernels.Aten(torch.bfloat16), net)(x)
    assert fast.dtype == torch.float32
    assert 1e-4 < (fast - plain).abs().max() < 0.03
    ours, theirs = (torch.cat([each.flatten() for each in gradients(y, net, x)]) for y in (fast, plain))
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


def test_onednn_is_never_handed_a_weight_with_gaps(monkeypatch):
    seen, x = [], torch.randn(64, 200)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", lambda x, weight, *rest: seen.append(weight))
    kernels.OneDnn().matmul(x[:, :64], x[:, :100])
    assert seen[0].is_contiguous() or seen[0].mT.is_contiguous()


@pytest.mark.parametrize("members", [None, 2])
def test_a_tall_batch_taken_in_blocks_matches_plain_autograd(members):
    torch.manual_seed(0)
    # With this many rows, some ReLU would sit on its kink, on one side in float32 and on the other in float64.
    net = on(kernels.Aten(), nn.MLP(3, 2, (8, 8), members=members, activation=torch.tanh))
    x = torch.randn(4100, 3, requires_grad=True)
    fast, plain = net(x), reference(net, x)
    torch.testing.assert_close(fast, plain.float())
    torch.testing.assert_close(gradients(fast, net, x), gradients(plain, net, x), atol=1e-4, rtol=1e-4)
