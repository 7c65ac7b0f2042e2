"""A world model: it encodes observations into the states of an RSSM, and predicts from those states."""

import torch
from torch import Tensor, nn

from tiller import ops
from tiller.core.batches import Sequences
from tiller.core.config import Count, Share, settings
from tiller.core.protocols import Setup
from tiller.core.specs import Box, Discrete, flat_size, spec_leaves
from tiller.core.trees import Tree, lookup
from tiller.nn.distributions import TwoHot
from tiller.nn.layers.cnn import FrameDecoder, FrameEncoder
from tiller.nn.layers.encoders import Encoder
from tiller.nn.scalers import ActionScaler, ObservationScaler
from tiller.nn.world_model.rssm import RSSM, normed_mlp


@settings
class WorldModelShape:
    """The sizes of a world model, and of the networks that read its states."""

    recurrent: Count = 128
    """The size of the recurrent state."""
    blocks: Count = 1
    """The recurrent weights are block-diagonal, in this many blocks."""
    latents: Count = 8
    """Categorical variables in a state."""
    classes: Count = 16
    """The values that each can take."""
    width: Count = 128
    """The width of every hidden layer."""
    layers: Count = 1
    """Hidden layers in the encoder, the decoder, the actor and the critic."""
    channels: Count = 8
    """Channels of the first convolution over an image."""
    bins: Count = 127
    """Bins of a predicted reward or value."""
    uniform_mix: Share = 0.01
    """The share of the uniform distribution in each latent, and in a discrete action."""
    standardise: bool = True
    """Standardise readings by running statistics before the symlog, so that small ones are modelled too."""


class TwoHotHead(nn.Module):
    """Maps (..., inputs) to a `TwoHot` over symexp-spaced bins from -5e8 to 5e8, whose mean starts at 0."""

    def __init__(self, inputs: int, hidden: tuple[int, ...], bins: int) -> None:
        super().__init__()
        self.net = normed_mlp(inputs, bins, hidden, output_scale=0)
        self.bins = nn.Buffer(ops.two_hot_bins(-20, 20, bins, spacing="symexp"), persistent=False)

    def forward(self, x: Tensor) -> TwoHot:
        return TwoHot(self.net(x), self.bins)


class WorldModel(nn.Module):
    """The world model of DreamerV3 (Hafner et al., 2023), over any observation and a continuous or discrete action.

    It reads and predicts *signals*: by dotted path, each image within [-0.5, 0.5], and the symlog of any other scaled
    leaf. A state's reward and continuation are those that came with it, not those of the action taken from it.
    """

    def __init__(self, setup: Setup, shape: WorldModelShape) -> None:
        super().__init__()
        specs, hidden = setup.specs, (shape.width,) * shape.layers
        self.standardise = shape.standardise
        self.scale_observation = ObservationScaler(
            specs.observation, None, "running" if self.standardise else "standard"
        )
        self.scale_action = ActionScaler(specs.action)
        self.choices = specs.action.n if isinstance(specs.action, Discrete) else 0
        leaves = spec_leaves(specs.observation)
        images = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, Box) and leaf.is_image}
        self.images = {path: leaf.shape for path, leaf in images.items()}
        self.readings = {path: leaf for path, leaf in leaves.items() if path not in self.images}
        self.reading_sizes = [flat_size(leaf) for leaf in self.readings.values()]

        self.own_encoder = Encoder(setup) if setup.encoder else None
        self.image_encoders = nn.ModuleList(
            FrameEncoder(image, shape.width, channels=shape.channels)
            for image in (() if setup.encoder else images.values())
        )
        inputs = self.own_encoder.features if self.own_encoder else sum(self.reading_sizes)
        self.encoder = normed_mlp(inputs, shape.width, hidden) if inputs else None
        self.rssm = RSSM(
            shape.width * (len(self.image_encoders) + bool(inputs)),
            flat_size(specs.action),
            **{name: getattr(shape, name) for name in ("recurrent", "width", "latents", "classes", "blocks")},
            uniform_mix=shape.uniform_mix,
        )
        size = self.rssm.size
        self.decoder = normed_mlp(size, sum(self.reading_sizes), hidden) if self.readings else None
        self.image_decoders = nn.ModuleList(
            FrameDecoder(image, size, channels=shape.channels) for image in images.values()
        )
        self.reward = TwoHotHead(size, (shape.width,), shape.bins)
        self.flags = normed_mlp(size, 1 + self.choices, (shape.width,))
        """Logits: that the task goes on, then that each discrete action is legal."""

    def signals(self, observation: Tree) -> dict[str, Tensor]:
        """Raw observations as the model reads them."""
        scaled = self.scale_observation(observation)
        return {path: lookup(scaled, path) - 0.5 for path in self.images} | {
            path: ops.symlog(lookup(scaled, path)) for path in self.readings
        }

    def embed(self, signals: dict[str, Tensor], rank: int = 1) -> Tensor:
        """Signals with `rank` leading axes, as one vector each."""
        parts = [encode(signals[path]) for path, encode in zip(self.images, self.image_encoders, strict=False)]
        if self.encoder is not None and self.own_encoder is not None:
            parts.append(self.encoder(self.own_encoder(signals.get("", signals))))
        elif self.encoder is not None:
            parts.append(self.encoder(torch.cat([_flat(signals[path], rank) for path in self.readings], -1)))
        return torch.cat(parts, -1)

    def decode(self, states: Tensor) -> dict[str, Tensor]:
        """The signals that `states` (..., size) stand for. Readings are flat."""
        signals = {path: decode(states) for path, decode in zip(self.images, self.image_decoders, strict=True)}
        if self.decoder is not None:
            signals |= zip(self.readings, self.decoder(states).split(self.reading_sizes, -1), strict=True)
        return signals

    def action_vector(self, scaled: Tensor) -> Tensor:
        """A scaled action as the RSSM takes it: clipped to its bounds, or a one-hot."""
        if not self.choices:
            return scaled.clamp(-1, 1)
        return (scaled.unsqueeze(-1) == torch.arange(self.choices, device=scaled.device)).float()

    def observe(self, batch: Sequences) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The posterior's states and logits along a batch, and the signals that it saw."""
        signals = self.signals(batch.observation)
        embeddings = self.embed(signals, 2) * batch.observed.unsqueeze(-1)
        actions = self.action_vector(self.scale_action(batch.previous_action))
        return *self.rssm.observe_sequence(actions, embeddings, batch.first), signals

    def losses(self, batch: Sequences, free_nats: float = 1.0) -> tuple[Tensor, dict[str, Tensor]]:
        """The posterior's states (B, L, size), and each scalar loss by name, unweighted."""
        states, posterior, signals = self.observe(batch)
        dynamics, representation = self.rssm.divergences(states, posterior)
        decoded = self.decode(states)
        errors = {path: (_flat(decoded[path], 2) - _flat(seen, 2)).square().sum(-1) for path, seen in signals.items()}
        flags, cross_entropy = self.flags(states), nn.functional.binary_cross_entropy_with_logits
        # Nothing came with the first observation of an episode.
        outcomes = {
            "reward": -self.reward(states).log_prob(batch.reward),
            "continue": cross_entropy(flags[..., 0], (~batch.terminal).float(), reduction="none"),
        }
        losses = {name: ops.masked_mean(loss, ~batch.first) for name, loss in outcomes.items()}
        for name, paths in (("image", self.images), ("reading", self.readings)):
            if paths:
                losses[name] = ops.masked_mean(torch.stack([errors[path] for path in paths]).sum(0), batch.observed)
        if batch.action_mask is not None:
            legality = cross_entropy(flags[..., 1:], batch.action_mask.float(), reduction="none")
            losses["legal"] = ops.masked_mean(legality.sum(-1), batch.observed)
        losses["dynamics"] = dynamics.clamp(min=free_nats).mean()
        losses["representation"] = representation.clamp(min=free_nats).mean()
        return states, losses


def _flat(x: Tensor, rank: int) -> Tensor:
    return x.unsqueeze(-1).flatten(rank)
