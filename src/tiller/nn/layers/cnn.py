"""Convolutional networks between images, (..., H, W, C), and feature vectors."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

from tiller.core.errors import TillerError


class ImageEncoder(nn.Module):
    """Float images (..., H, W, C) of the given `shape`, from 8x8 up, to features (..., `features`).

    Strided 4x4 convolutions halve the image until its shorter side is under 8, as in Dreamer (Hafner et al. 2020).
    The first has `channels` channels, and each doubles them, up to 8 times. Each is normalised per image, so results do
    not depend on the batch. A linear layer and `activation` come last. Scale bytes to about [0, 1] first.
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
            self.layers.extend([nn.Conv2d(before, after, 4, stride=2, padding=1), nn.GroupNorm(1, after), activation()])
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
            # The output padding gives back the row or column that halving an odd size rounded away.
            grow = nn.ConvTranspose2d(before, after, 4, stride=2, padding=1, output_padding=(height % 2, width % 2))
            self.layers.extend([nn.GroupNorm(1, before), activation(), grow])

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[-1:] != (self.features,):
            raise TillerError(f"Expected {self.features} features on the last axis, got shape {tuple(features.shape)}.")
        images = self.layers(features.reshape(-1, self.features)).permute(0, 2, 3, 1)
        return images.reshape(*features.shape[:-1], *self.shape)


def _stages(shape: tuple[int, ...], features: int, channels: int) -> list[tuple[int, int, int]]:
    """The (channels, height, width) of the image and of each halving of it."""
    if len(shape) != 3 or min(shape[:2]) < 8 or shape[2] < 1:
        raise TillerError(f"An image's shape must be (height, width, channels) and at least 8x8, got {shape}.")
    if min(features, channels) < 1:
        raise TillerError(f"features and channels must be at least 1, got {features} and {channels}.")
    height, width, colours = shape
    stages = [(colours, height, width)]
    while min(height, width) >= 8:
        height, width = height // 2, width // 2
        stages.append((channels * min(2 ** (len(stages) - 1), 8), height, width))
    return stages
