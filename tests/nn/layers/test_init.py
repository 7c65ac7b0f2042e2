import pytest
import torch
from torch import nn

from tiller.nn.layers.init import init_truncated_normal_


@pytest.mark.parametrize(
    ("layer", "fans"),
    [(nn.Linear(600, 200), 800), (nn.Conv2d(64, 128, 4), 192 * 16), (nn.ConvTranspose1d(256, 128, 3), 384 * 3)],
)
def test_weights_have_the_variance_asked_for_after_a_cut_at_two_deviations(layer, fans):
    init_truncated_normal_(nn.Sequential(layer), generator=torch.Generator().manual_seed(0))
    assert layer.weight.var().item() == pytest.approx(2 / fans, rel=0.02)
    assert layer.weight.abs().max().item() == pytest.approx(2 * (2 / fans) ** 0.5 / 0.87963, rel=0.002)
    assert not layer.bias.any()


def test_norms_are_reset_and_other_layers_are_left_alone():
    norms = [nn.LayerNorm(3), nn.RMSNorm(3), nn.BatchNorm2d(3), nn.GroupNorm(1, 3)]
    weightless = [nn.LayerNorm(3, elementwise_affine=False), nn.InstanceNorm1d(3)]
    model = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2, bias=False), *norms, *weightless)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 7)
    assert init_truncated_normal_(model) is model
    assert (model[0].weight == 7).all()
    for name, parameter in model[2:].named_parameters():
        assert (parameter == (1 if name.endswith("weight") else 0)).all()


def test_a_generator_decides_the_weights():
    first, second = (init_truncated_normal_(nn.Linear(3, 3), generator=torch.Generator().manual_seed(0)) for _ in "ab")
    assert torch.equal(first.weight, second.weight)
