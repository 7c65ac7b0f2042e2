"""Images with their axes in any usual order."""

import json
from unittest import mock

import numpy as np
import PIL.Image
import pytest
import torch
from tiny_runs import CASES, QUIET

import tiller
from tiller.agents import BCConfig
from tiller.core import Box
from tiller.core.specs import ChannelsLastBox
from tiller.data import from_steps
from tiller.nn.layers.cnn import FrameDecoder, ImageDecoder, channels_last

CHANNELS = {(8, 32, 32): 8, (32, 32): 1, (2, 16, 16, 3): 6, (2, 3, 8, 12): 6, (5, 5, 3): 3, (3, 4, 4): 3}
CHANNELS |= {(8, 10, 12): 12, (16, 8, 8): 16}


def log(shape, largest=255):
    frames = np.random.default_rng(0).integers(largest + 1, size=(12, *shape), dtype=np.uint8)
    return from_steps(frames, np.linspace(-1, 1, 12), np.ones(12), np.arange(12) == 11)


def first_convolution(policy):
    return next((each for each in policy.modules() if isinstance(each, torch.nn.Conv2d)), None)


def train(data, out):
    return tiller.train(BCConfig(hidden=(8,), batch_size=4), data=data, updates=1, out=out, **QUIET)


@pytest.mark.parametrize("shape", CHANNELS, ids=str)
def test_a_policy_convolves_over_height_and_width(tmp_path, shape):
    policy = tiller.load_policy(train(data := log(shape), tmp_path))
    assert first_convolution(policy).in_channels == CHANNELS[shape]
    assert tiller.Actor(policy)(data.observations[0]).shape == (1,)


@pytest.mark.parametrize(
    ("shape", "pixel", "place"),
    [
        ((8, 32, 32), (5, 1, 2), (1, 2, 5)),
        ((32, 32), (1, 2), (1, 2, 0)),
        ((2, 16, 16, 3), (1, 4, 5, 2), (4, 5, 5)),
        ((2, 3, 8, 12), (1, 0, 7, 11), (7, 11, 3)),
    ],
)
def test_a_pixel_keeps_its_place_on_the_way_in_and_out(shape, pixel, place):
    spec, images = Box(shape, dtype="uint8"), torch.zeros(2, *shape)
    images[(1, *pixel)] = 1
    moved = channels_last(images, spec)
    assert moved.nonzero().tolist() == [[1, *place]]
    with mock.patch.object(ImageDecoder, "forward", return_value=moved):
        assert torch.equal(FrameDecoder(spec, 4, 1)(torch.zeros(2, 4)), images)


def test_boards_of_codes_are_no_images():
    assert not any(spec.is_image for spec in (Box((3, 3), dtype="uint8"), Box((19, 19), 0, 2, "uint8")))
    assert not log((19, 19), largest=2).specs.observation.is_image


def test_a_world_model_draws_the_newest_of_its_stacked_frames(tmp_path):
    run = tiller.train(CASES["dreamer"][0], data=(data := log((2, 16, 16, 3))), updates=1, out=tmp_path / "a", **QUIET)
    data.observations[:, 1] = (255, 0, 0)
    tiller.imagine(run, data=data, context=2, horizon=2, picture=tmp_path / "strips.png")
    with PIL.Image.open(tmp_path / "strips.png") as picture:
        assert picture.getpixel((10, 10)) == (255, 0, 0)


@pytest.mark.parametrize(("shape", "channels"), [((8, 32, 32), 32), ((32, 32), None)])
def test_a_run_from_before_axes_were_found_keeps_its_network(tmp_path, shape, channels):
    with mock.patch("tiller.data.io.episodes.Box", ChannelsLastBox):
        run = train(log(shape), tmp_path)
    for path in (run.path / "config.json", run.checkpoints[-1] / "manifest.json"):
        record = json.loads(path.read_text())
        del record["finds_image_axes"]
        path.write_text(json.dumps(record))
    for updates in (2, 3):
        tiller.resume(run.path, data=log(shape), updates=updates, progress=False)
        assert getattr(first_convolution(tiller.load_policy(run.path)), "in_channels", None) == channels
