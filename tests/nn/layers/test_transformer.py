import pytest
import torch

from tiller import nn
from tiller.core import TillerError


def torch_twin(model, width, heads):
    """The same weights in torch's own transformer layers."""
    layers = []
    for block in model.blocks:
        layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, batch_first=True, norm_first=True)
        parts = {"self_attn.out_proj": block.mix, "linear1": block.widen, "linear2": block.narrow}
        parts |= {"norm1": block.attention_norm, "norm2": block.feed_norm}
        state = {f"{name}.{key}": value for name, part in parts.items() for key, value in part.state_dict().items()}
        for key in ("weight", "bias"):
            state[f"self_attn.in_proj_{key}"] = torch.cat(
                [getattr(p, key) for p in (block.query, block.key, block.value)]
            )
        layer.load_state_dict(state)
        layers.append(layer)

    def forward(x):
        for layer in layers:
            x = layer(x, torch.nn.Transformer.generate_square_subsequent_mask(x.shape[1]))
        return model.norm(x)

    return forward, layers


@pytest.mark.parametrize("outputs", [slice(None), slice(1, None, 3)])
@pytest.mark.parametrize("heads", [1, 4])
def test_the_fast_path_matches_torchs_transformer_and_its_gradients(outputs, heads):
    torch.manual_seed(0)
    model, x = nn.CausalTransformer(64, 2, heads), torch.randn(9, 8, 64, requires_grad=True)
    nn.use_kernel(model, nn.choose_kernel("fp32"))
    twin, layers = torch_twin(model, 64, heads)
    ours, theirs = model(x, outputs), twin(x)[:, outputs]
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(
        torch.autograd.grad(ours, [x, model.blocks[0].widen.weight, model.blocks[1].mix.bias], weights),
        torch.autograd.grad(theirs, [x, layers[0].linear1.weight, layers[1].self_attn.out_proj.bias], weights),
        atol=1e-4,
        rtol=1e-4,
    )


def test_no_token_sees_a_later_one():
    model, x = nn.CausalTransformer(8, 2, 2), torch.randn(3, 6, 8)
    changed = torch.cat([x[:, :4], torch.full((3, 2, 8), 999.0)], 1)
    assert torch.equal(model(x)[:, :4], model(changed)[:, :4])


def test_dropout_has_its_rate_keeps_the_mean_and_follows_torchs_seed():
    dropout, x = nn.CausalTransformer(8, 1, dropout=0.1).dropout, torch.ones(400_001)
    torch.manual_seed(0)
    first, second = dropout(x), dropout(x)
    torch.manual_seed(0)
    assert torch.equal(first, dropout(x))
    assert not torch.equal(first, second)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.003)
    assert torch.equal(dropout.eval()(x), x)


def test_heads_must_divide_the_width():
    with pytest.raises(TillerError, match="multiple of the number of heads"):
        nn.CausalTransformer(10, 1, 3)
