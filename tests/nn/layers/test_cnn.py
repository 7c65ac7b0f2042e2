import pytest
import torch

from tiller.core.errors import TillerError
from tiller.nn.layers.cnn import ImageDecoder, ImageEncoder


def autoencoder(shape):
    torch.manual_seed(0)
    return torch.nn.Sequential(ImageEncoder(shape, 16, channels=4), ImageDecoder(shape, 16, channels=4))


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (7, 7, 3), (5, 20, 2), (8, 8, 1), (9, 15, 3), (64, 64, 3), (84, 84, 4), (35, 101, 2)]
)
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_any_size_and_leading_shape_comes_back(shape, batch):
    encoder, decoder = autoencoder(shape).double()
    images = torch.rand(*batch, *shape, dtype=torch.float64)
    features = encoder(images)
    decoded = decoder(features)
    assert (features.shape, decoded.shape, decoded.dtype) == ((*batch, 16), images.shape, images.dtype)


def test_every_pixel_of_an_odd_image_counts_and_other_images_do_not():
    images = torch.rand(2, 19, 35, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(autoencoder((19, 35, 3))(images)[0].sum(), images)
    assert gradient[0].all() and not gradient[1].any()


def test_the_pair_learns_to_reconstruct():
    model, images = autoencoder((8, 8, 1)), torch.eye(8)[:, None, :, None].expand(8, 8, 8, 1)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(150):
        optimiser.zero_grad()
        (loss := (model(images) - images).square().mean()).backward()
        optimiser.step()
    assert loss < images.var() / 10


def test_compiles_without_graph_breaks():
    model, images = autoencoder((9, 8, 3)), torch.rand(2, 9, 8, 3)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(images), model(images))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: ImageEncoder((3, 64, 64)), "height, width, channels"),
        (lambda: ImageEncoder((8, 8, 3), 0), "features"),
        (lambda: ImageEncoder((8, 8, 3))(torch.zeros(3, 8, 8)), r"\(3, 8, 8\)"),
        (lambda: ImageEncoder((8, 8, 3))(torch.zeros(8, 8, 3, dtype=torch.uint8)), "uint8"),
        (lambda: ImageDecoder((8, 8, 3))(torch.zeros(2, 128)), "256 features"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(TillerError, match=cause):
        call()
