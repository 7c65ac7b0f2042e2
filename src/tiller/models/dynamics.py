"""An ensemble that learns what follows a state and an action (after Chua et al., 2018)."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from tiller import nn, ops, optim
from tiller.models.transitions import MEMBERS, BootstrapData, FitDiagnostics, draw, subsample

_HIDDEN, _ENDING_HIDDEN, _BATCH, _RATE = (128, 128, 128), (64, 64), 256, 1e-2
_ENDINGS, _CHECKS, _CHECKED_STEPS, _LATE_GAIN = 32, 20, 4000, 0.1


class DynamicsOutput(NamedTuple):
    mean: Tensor
    """Of the reward, then of each reading's change, all standardised."""
    log_std: Tensor
    symbols: list[Tensor]


class Dynamics(torch.nn.Module):
    """The reward and each reading's change are normal, and the termination and each symbol are categorical."""

    def __init__(self, transitions: BootstrapData) -> None:
        super().__init__()
        self.transitions, code = transitions, transitions.code
        changes = (transitions.next_states - transitions.states)[:, : code.readings]
        self.scale_reward, self.scale_change = nn.RunningScaler(), nn.RunningScaler((code.readings,))
        self.scale_reward.update(transitions.rewards)
        if code.readings:
            self.scale_change.update(changes[transitions.goes_on])
        self.moves = changes[transitions.goes_on].any(0)
        self.targets = torch.cat([self.scale_reward(transitions.rewards)[:, None], self.scale_change(changes)], 1)
        self.low, self.high = code.logged[:, : code.readings].aminmax(dim=0)
        self.reward_range = transitions.rewards.aminmax()
        self.widths = [1 + code.readings, 1 + code.readings, *code.sizes]
        self.net = nn.MLP(transitions.width, sum(self.widths), _HIDDEN, members=MEMBERS, activation=silu)
        # A network of its own, since in a shared one the rare terminations are drowned out.
        self.ending = nn.MLP(transitions.width, 1, _ENDING_HIDDEN, members=MEMBERS) if transitions.ended.any() else None
        nn.use_kernel(self, nn.choose_kernel("fp32"))

    def forward(self, inputs: Tensor) -> DynamicsOutput:
        mean, free, *symbols = self.net(inputs, per_member=inputs.dim() == 3).split(self.widths, -1)
        return DynamicsOutput(mean, 4.5 * (free / 4.5 + 1).tanh() - 3.5, symbols)

    def sample(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From each member's states and action features (members, B, ...): next states, rewards and terminations."""
        code = self.transitions.code
        inputs = torch.cat([code.features(states), actions], -1)
        mean, log_std, symbols = self(inputs)
        drawn = mean + log_std.exp() * torch.randn_like(mean)
        # A network's guesses grow without bound outside what it has seen, so they are held to the logged range.
        changes = self.scale_change.inverse(drawn[..., 1:]) * self.moves
        readings = (states[..., : code.readings] + changes).clamp(self.low, self.high)
        chosen = [(logits + ops.gumbel_noise(logits)).argmax(-1, keepdim=True) for logits in symbols]
        reward = self.scale_reward.inverse(mean[..., 0]).clamp(*self.reward_range)
        chance = 0.0 if self.ending is None else self.ending(inputs, per_member=True).squeeze(-1).sigmoid()
        return torch.cat([readings, *chosen], -1), reward, torch.rand_like(reward) < chance

    def fit(self, updates: int) -> FitDiagnostics:
        """Train, and keep the weights that did best on the held-out episodes.

        The fit has converged if the second half of the updates brought less than a tenth of the gain there.
        """
        transitions = self.transitions
        optimizer = optim.adam(self.parameters(), _RATE, betas=(0.9, 0.99), weight_decay=0.01)
        scheduler = optim.Scheduler(optimizer, lambda step: optim.warmup(step, 50) * optim.linear_decay(step, updates))
        # Terminations are rare and decide much. Each batch has some, weighted back to their true share.
        endings = [pool[transitions.ended[pool]] for pool in transitions.resamples]
        shares = torch.tensor(
            [len(ends) / len(pool) for ends, pool in zip(endings, transitions.resamples, strict=True)]
        )
        extra = torch.where(shares > 0, _ENDINGS / shares, 0)[:, None]
        endings = [ends if len(ends) else pool for ends, pool in zip(endings, transitions.resamples, strict=True)]

        checked, every = subsample(transitions.held_out, _CHECKED_STEPS), -(-updates // _CHECKS)
        errors, best = [self._error(checked)], copy.deepcopy(self.state_dict())
        for done in range(1, updates + 1):
            rows = draw(transitions.resamples, _BATCH)
            squares, log_std, known, surprise = self._misses(rows)
            # Weighted by the deviation, so that steps that are hard to predict are not given up (Seitzer et al., 2022).
            normal = (squares * (-2 * log_std).exp() / 2 + log_std) * log_std.detach().exp() * known
            loss = (normal.sum() + surprise.sum()) / _BATCH
            if self.ending is not None:
                rows = torch.cat([rows, draw(endings, _ENDINGS)], 1)
                loss = loss + (self._ending_loss(rows) / (_BATCH + extra * transitions.ended[rows])).sum()
            optim.minimize(loss, optimizer)
            scheduler.step()
            if (updates - done) % every == 0:
                errors.append(self._error(checked))
                if errors[-1] <= min(errors):
                    best = copy.deepcopy(self.state_dict())
        self.load_state_dict(best)
        late_gain = min(errors[: (len(errors) + 1) // 2]) - min(errors)
        with torch.no_grad():
            squares, log_std, known, _ = self._misses(checked)
        found, expected = (float(ops.masked_mean(each, known.bool())) for each in (squares, (2 * log_std).exp()))
        return FitDiagnostics.of(late_gain < _LATE_GAIN * (errors[0] - min(errors)), found, expected)

    def _misses(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of each number: the squared error, the log deviation, and whether it was logged. Then the symbols' loss."""
        transitions, (mean, log_std, symbols) = self.transitions, self(self.transitions.inputs(rows))
        goes_on = transitions.goes_on[rows].float()
        known = goes_on[..., None].expand_as(mean).clone()
        known[..., 0] = 1
        surprise = torch.zeros_like(mean[..., 0])
        wanted = transitions.next_states[rows][..., transitions.code.readings :].long().unbind(-1)
        for logits, symbol in zip(symbols, wanted, strict=True):
            surprise = surprise - goes_on * nn.at_action(logits.log_softmax(-1), symbol.expand_as(surprise))
        return (mean - self.targets[rows]).square(), log_std, known, surprise

    def _ending_loss(self, rows: Tensor) -> Tensor:
        assert self.ending is not None
        logits = self.ending(self.transitions.inputs(rows), per_member=rows.dim() == 2).squeeze(-1)
        ended = self.transitions.ended[rows].float().expand_as(logits)
        return binary_cross_entropy_with_logits(logits, ended, reduction="none")

    @torch.no_grad()
    def _error(self, rows: Tensor) -> float:
        squares, _, known, surprise = self._misses(rows)
        ending = 0 if self.ending is None else self._ending_loss(rows)
        return float(((squares * known).sum(-1) + surprise + ending).mean())
