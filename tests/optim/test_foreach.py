import pytest
import torch

from tiller.optim._foreach import Fused, Plain, foreach, probe


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "call",
    [
        lambda kernels, x, y: kernels.lerp_(x, y, 0.3),
        lambda kernels, x, y: kernels.copy_(x, y),
        lambda kernels, x, y: kernels.addcmul_(x, y, [y[0]] * 3),
        lambda kernels, x, y: kernels.scale_(x, y[0]),
        lambda kernels, x, y: list(kernels.scale(x, y[0])),
        lambda kernels, x, y: list(kernels.scale(x, 0.5)),
        lambda kernels, x, y: list(kernels.norms(x)),
    ],
)
def test_fused_and_plain_agree(call, dtype):
    def run(kernels):
        torch.manual_seed(0)
        x, y = ([torch.randn(shape, dtype=dtype).t() for shape in ((), (37,), (3, 5))] for _ in range(2))
        return call(kernels, x, y), x, y

    torch.testing.assert_close(run(Fused), run(Plain))


def test_the_probe_falls_back_when_an_operator_is_wrong_or_gone(monkeypatch):
    assert foreach is Fused
    monkeypatch.setattr(torch, "_foreach_lerp_", lambda *args: None)
    assert probe() is Plain
    monkeypatch.delattr(torch, "_foreach_lerp_")
    assert probe() is Plain
