import pytest
import torch

from tiller import TillerError, nn
from tiller.core import Box, Discrete, Setup, Specs


def encoder(observation, factory=None):
    return nn.Encoder(Setup(specs=Specs(observation=observation, action=Discrete(2)), updates=1, encoder=factory))


def test_leaves_are_joined_in_key_order_and_a_missing_one_is_named():
    encode = encoder({"b": Box((2, 1)), "a": Box(())})
    a, b = torch.tensor([1.0]), torch.tensor([[[2.0], [3.0]]])
    assert encode({"a": a, "b": b}).tolist() == encode({"b": b, "a": a}).tolist() == [[1, 2, 3]]
    with pytest.raises(TillerError, match="'b' is missing"):
        encode({"a": a})


@pytest.mark.parametrize("lead", [(), (4,), (4, 5)])
def test_any_leading_shape_comes_back_with_images_too(lead):
    encode = encoder({"camera": Box((8, 8, 3), dtype="uint8"), "speed": Box((2,))})
    speed = torch.randn(*lead, 2)
    features = encode({"camera": torch.rand(*lead, 8, 8, 3), "speed": speed})
    assert features.shape == (*lead, encode.features)
    assert torch.equal(features[..., -2:], speed)


def test_a_users_encoder_gets_the_scaled_spec_and_one_batch_axis():
    encode = encoder(Discrete(3, start=5), lambda spec: torch.nn.BatchNorm1d(spec.shape[0]))
    assert encode.features == 3
    assert encode.net.training and encode.net.num_batches_tracked == 0  # Measuring its width taught it nothing.
    assert encode(torch.randn(4, 5, 3)).shape == (4, 5, 3)


def test_an_encoder_that_gives_no_feature_vector_is_refused():
    with pytest.raises(TillerError, match=r"\(B, features\).*\(2, 3, 4\)"):
        encoder(Box((3, 4)), lambda spec: torch.nn.Identity())
