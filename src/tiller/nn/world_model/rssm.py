"""The recurrent state-space model of Dreamer (Hafner et al., 2023)."""

import torch
from torch import Tensor, nn

from tiller import ops
from tiller.core.errors import TillerError
from tiller.nn.layers.linear import Linear
from tiller.nn.layers.mlp import MLP


class RSSM(nn.Module):
    """A state is one vector: a recurrent part h of size `recurrent`, then one-hots z of `latents` x `classes`.

    h[t] = GRU(h[t-1], z[t-1], a[t-1]). The posterior draws z[t] from h[t] and an embedding of the observation, and the
    prior from h[t] alone. Draws have straight-through gradients, and each distribution is mixed with a share
    `uniform_mix` of the uniform one. The GRU's recurrent weights are block-diagonal, in `blocks` blocks.
    """

    def __init__(
        self,
        embedding: int,
        action: int,
        *,
        recurrent: int,
        width: int,
        latents: int,
        classes: int,
        blocks: int = 1,
        uniform_mix: float = 0.01,
    ) -> None:
        super().__init__()
        if recurrent % blocks:
            raise TillerError(f"The recurrent size, {recurrent}, must be a multiple of the {blocks} blocks.")
        self.recurrent, self.classes, self.blocks, self.uniform_mix = recurrent, classes, blocks, uniform_mix
        self.size = recurrent + latents * classes
        self.mix, self.mix_norm = Linear(self.size + action, width, hidden=True), nn.LayerNorm(width)
        # Each part starts with a like say. By the usual rule, a few action inputs would be lost among the others.
        parts = self.mix.weight.detach().split([recurrent, latents * classes, action], 1)
        for weights, active in zip(parts, (recurrent, latents, 1), strict=True):
            weights.uniform_(-(active**-0.5), active**-0.5)
        block = recurrent // blocks
        self.gates = Linear(width + block, 3 * block, members=blocks if blocks > 1 else None, hidden=True)
        # A unit's candidate starts as its own value. Otherwise a cue fades to nothing before any loss can ask for it.
        self.gates.weight.detach()[..., block : 2 * block, width:].diagonal(dim1=-2, dim2=-1).add_(2)
        self.prior = normed_mlp(recurrent, latents * classes, (width,))
        self.posterior = normed_mlp(recurrent + embedding, latents * classes, (width,))

    def advance(self, state: Tensor, action: Tensor) -> Tensor:
        """The next recurrent part, (B, recurrent), from states (B, size) and actions (B, action)."""
        mixed = nn.functional.silu(self.mix_norm(self.mix(torch.cat([state, action], -1))))
        memory = state[:, : self.recurrent]
        if self.blocks > 1:
            memory = memory.unflatten(-1, (self.blocks, -1)).transpose(0, 1)
            mixed = mixed.expand(self.blocks, -1, -1)
        reset, candidate, update = self.gates(torch.cat([mixed, memory], -1)).chunk(3, -1)
        # The offset makes an untrained unit keep most of what it holds.
        memory = memory.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())
        return memory.transpose(0, 1).flatten(1) if self.blocks > 1 else memory

    def observe(
        self, state: Tensor, action: Tensor, embedding: Tensor, *, sample: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The state after `action` and the observation that it led to, with the posterior's logits."""
        memory = self.advance(state, action)
        logits = self.posterior(torch.cat([memory, embedding], -1))
        return self._join(memory, logits, sample), logits

    def imagine(self, state: Tensor, action: Tensor, *, sample: bool = True) -> Tensor:
        """The state after `action`, by the prior."""
        memory = self.advance(state, action)
        return self._join(memory, self.prior(memory), sample)

    def observe_sequence(self, actions: Tensor, embeddings: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        """`observe` along (B, L), from zeros at the start and wherever `first` is set. Each action came before."""
        goes_on = (~first).unsqueeze(-1).to(actions.dtype)
        state, steps = actions.new_zeros(len(actions), self.size), []
        for action, embedding, kept in zip(
            *(each.unbind(1) for each in (actions * goes_on, embeddings, goes_on)), strict=True
        ):
            state, logits = self.observe(state * kept, action, embedding)
            steps.append((state, logits))
        states, posteriors = zip(*steps, strict=True)
        return torch.stack(states, 1), torch.stack(posteriors, 1)

    def divergences(self, states: Tensor, posterior_logits: Tensor) -> tuple[Tensor, Tensor]:
        """KL(posterior || prior) twice, each (...): the first trains only the prior, the second only the posterior."""
        prior, posterior = map(self._log_probs, (self.prior(states[..., : self.recurrent]), posterior_logits))

        def divergence(left: Tensor, right: Tensor) -> Tensor:
            return (left.exp() * (left - right)).sum((-2, -1))

        return divergence(posterior.detach(), prior), divergence(posterior, prior.detach())

    def _log_probs(self, logits: Tensor) -> Tensor:
        probs = logits.unflatten(-1, (-1, self.classes)).softmax(-1)
        return ((1 - self.uniform_mix) * probs + self.uniform_mix / self.classes).clamp(min=1e-30).log()

    def _join(self, memory: Tensor, logits: Tensor, sample: bool) -> Tensor:
        drawn = ops.straight_through_categorical(logits, self.classes, sample=sample, uniform_mix=self.uniform_mix)
        return torch.cat([memory, drawn.flatten(-2)], -1)


def normed_mlp(inputs: int, outputs: int, hidden: tuple[int, ...], *, output_scale: float = 1.0) -> MLP:
    """An MLP with layer norm and SiLU, whose last layer starts at `output_scale` times its usual size."""
    net = MLP(inputs, outputs, hidden, activation=nn.functional.silu, layer_norm=True)
    with torch.no_grad():
        for parameter in net.layers[-1].parameters():
            parameter.mul_(output_scale)
    return net
