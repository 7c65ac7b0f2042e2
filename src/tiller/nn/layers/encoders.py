"""Encoders from scaled observations to one feature vector."""

import math

import optree
import torch
from torch import Tensor, nn

from tiller.core.errors import TillerError
from tiller.core.protocols import Setup
from tiller.core.specs import Box, Spec, flat_size, spec_leaves
from tiller.core.tensors import zeros
from tiller.core.trees import Tree, lookup
from tiller.nn.layers.cnn import FrameEncoder
from tiller.nn.scalers import scaled_spec

_IMAGE_FEATURES = 256


class Encoder(nn.Module):
    """Maps scaled observations with any leading shape to (..., `features`).

    It runs the user's encoder if the setup has one. Otherwise it joins the leaves in key order, flattened, with each
    image first passed through an `ImageEncoder`.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        spec = scaled_spec(setup.specs.observation)
        self.path, leaf = next(iter(spec_leaves(spec).items()))
        assert isinstance(leaf, Box)
        self.rank = len(leaf.shape)
        self.net = setup.encoder(spec) if setup.encoder else _Join(setup.specs.observation)
        with torch.no_grad():
            sample = self.net.eval()(zeros(spec, 2))
        self.net.train()
        if not isinstance(sample, Tensor) or sample.dim() != 2 or len(sample) != 2:
            gave = f"shape {tuple(sample.shape)}" if isinstance(sample, Tensor) else type(sample).__name__
            raise TillerError(f"An encoder must map a batch of B observations to (B, features); for 2 it gave {gave}.")
        self.features = sample.shape[1]

    def forward(self, scaled: Tree) -> Tensor:
        leaf = lookup(scaled, self.path)
        lead = leaf.shape[: leaf.dim() - self.rank]
        if len(lead) == 1:
            return self.net(scaled)
        merged = optree.tree_map(lambda x: x.reshape(math.prod(lead), *x.shape[len(lead) :]), scaled)
        return self.net(merged).reshape(*lead, self.features)


class _Join(nn.Module):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        leaves = spec_leaves(spec)
        self.sizes = {path: flat_size(leaf) for path, leaf in leaves.items()}
        self.images = nn.ModuleDict(
            {
                str(i): FrameEncoder(leaf, _IMAGE_FEATURES)
                for i, leaf in enumerate(leaves.values())
                if isinstance(leaf, Box) and leaf.is_image
            }
        )

    def forward(self, scaled: Tree) -> Tensor:
        parts = []
        for i, (path, size) in enumerate(self.sizes.items()):
            leaf = lookup(scaled, path)
            parts.append(self.images[str(i)](leaf) if str(i) in self.images else leaf.reshape(-1, size))
        return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
