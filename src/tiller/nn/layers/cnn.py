"""Convolutional networks between images, (..., H, W, C), and feature vectors."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from tiller.core.errors import TillerError
from tiller.core.specs import Box, height_axis

_SMALLEST_HALVED = 8


class ImageEncoder(nn.Module):
    """Float images (..., H, W, C) of the given `shape` to features (..., `features`).

    Strided 4x4 convolutions halve the image until its shorter side is under 8, as in Dreamer (Hafner et al. 2020).
    The first has `channels` channels, and each doubles them, up to 8 times. Each is normalised per image, so results do
    not depend on the batch. An image that is under 8 already gets one 3x3 convolution, which keeps its size. A linear
    layer and `activation` come last. Scale bytes to about [0, 1] first.
    """

    def __init__(
        self,
        shape: Sequence[int],
        features: int = 256,
        *,
        channels: int = 32,
        activation: Callable[[], nn.Module] = nn.SiLU,
    ) -> None:
        super().__init__()
        self.shape, self.features = tuple(shape), features
        stages = _stages(self.shape, features, channels)
        self.layers = nn.Sequential()
        for (before, _, _), (after, _, _) in pairwise(stages):
            if min(self.shape[:2]) < _SMALLEST_HALVED:
                # Small grids often hold codes such as 0 to 10. Divided by 255, they would be lost beside a bias.
                convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
            else:
                convolution = nn.Conv2d(before, after, 4, stride=2, padding=1)
            self.layers.extend([convolution, nn.GroupNorm(1, after), activation()])
        self.layers.extend([nn.Flatten(), nn.Linear(math.prod(stages[-1]), features), activation()])

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[-3:] != self.shape or not images.is_floating_point():
            raise TillerError(f"Expected float images of shape {self.shape}, got {images.dtype} {tuple(images.shape)}.")
        features = self.layers(images.reshape(-1, *self.shape).permute(0, 3, 1, 2))
        return features.reshape(*images.shape[:-3], self.features)


class ImageDecoder(nn.Module):
    """Features (..., `features`) to images (..., H, W, C) of exactly `shape`: the mirror of `ImageEncoder`.

    It is built from transposed convolutions (Hafner et al. 2020). The last has no activation, so pixels are unbounded.
    """

    def __init__(
        self,
        shape: Sequence[int],
        features: int = 256,
        *,
        channels: int = 32,
        activation: Callable[[], nn.Module] = nn.SiLU,
    ) -> None:
        super().__init__()
        self.shape, self.features = tuple(shape), features
        stages = _stages(self.shape, features, channels)[::-1]
        self.layers = nn.Sequential(nn.Linear(features, math.prod(stages[0])), nn.Unflatten(-1, stages[0]))
        for (before, _, _), (after, height, width) in pairwise(stages):
            if min(self.shape[:2]) < _SMALLEST_HALVED:
                grow = nn.ConvTranspose2d(before, after, 3, padding=1)
            else:  # The output padding gives back the row or column that halving an odd size rounded away.
                grow = nn.ConvTranspose2d(before, after, 4, stride=2, padding=1, output_padding=(height % 2, width % 2))
            self.layers.extend([nn.GroupNorm(1, before), activation(), grow])

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[-1:] != (self.features,):
            raise TillerError(f"Expected {self.features} features on the last axis, got shape {tuple(features.shape)}.")
        images = self.layers(features.reshape(-1, self.features)).permute(0, 2, 3, 1)
        return images.reshape(*features.shape[:-1], *self.shape)


class FrameEncoder(ImageEncoder):
    """An `ImageEncoder` for images whose axes lie as in `spec`."""

    def __init__(self, spec: Box, features: int, channels: int = 32) -> None:
        super().__init__(_channels_last_shape(spec), features, channels=channels)
        self.spec = spec

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(channels_last(images, self.spec))


class FrameDecoder(ImageDecoder):
    """An `ImageDecoder` to images whose axes lie as in `spec`."""

    def __init__(self, spec: Box, features: int, channels: int = 32) -> None:
        super().__init__(_channels_last_shape(spec), features, channels=channels)
        self.spec = spec

    def forward(self, features: Tensor) -> Tensor:
        images = super().forward(features).unflatten(-1, (math.prod(self.spec.shape[: height_axis(self.spec)]), -1))
        return images.movedim(-2, -4).reshape(*features.shape[:-1], *self.spec.shape)


def channels_last(images: Tensor, spec: Box) -> Tensor:
    """Images (..., *spec.shape) as (..., H, W, C). The channels of each stacked frame stay together."""
    shape = _channels_last_shape(spec)
    if len(spec.shape) == 3 and not height_axis(spec):
        return images
    lead, frames = images.shape[: -len(spec.shape)], math.prod(spec.shape[: height_axis(spec)])
    stacked = images.reshape(*lead, frames, *shape[:2], shape[2] // frames)
    return stacked.movedim(-4, -2).reshape(*lead, *shape)


def _channels_last_shape(spec: Box) -> tuple[int, int, int]:
    height, width = spec.shape[height_axis(spec) :][:2]
    return height, width, math.prod(spec.shape) // max(height * width, 1)


def _stages(shape: tuple[int, ...], features: int, channels: int) -> list[tuple[int, int, int]]:
    """The (channels, height, width) of the image and of each halving of it."""
    if len(shape) != 3 or min(shape) < 1 or (shape[0] < _SMALLEST_HALVED and height_axis(Box(shape))):
        raise TillerError(f"An image's shape must be (height, width, channels), got {shape}.")
    if min(features, channels) < 1:
        raise TillerError(f"features and channels must be at least 1, got {features} and {channels}.")
    height, width, colours = shape
    stages = [(colours, height, width)]
    while min(height, width) >= _SMALLEST_HALVED:
        height, width = height // 2, width // 2
        stages.append((channels * min(2 ** (len(stages) - 1), 8), height, width))
    return stages if len(stages) > 1 else [*stages, (channels, height, width)]
