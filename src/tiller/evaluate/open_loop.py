"""Open-loop prediction: how far a world model can predict without observations."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from tiller import nn
from tiller.core import AgentConfig, EncoderFactory, Sequences, SequenceSampling, TillerError
from tiller.core.specs import Box, spec_leaves
from tiller.data import Columns, load_dataset
from tiller.data.io.load import DataSource, as_dataset
from tiller.data.plant.agent_view import agent_view
from tiller.data.sampling.sequences import SequenceSampler
from tiller.data.spec_matching import conform_to_specs
from tiller.envs.making import EnvSource
from tiller.evaluate._collect import collect
from tiller.nn.layers.cnn import channels_last
from tiller.runs.config_file import inherited_task, require_same_task
from tiller.runs.run import Run, RunSource, load_policy
from tiller.tasks import TaskSource
from tiller.tasks.policy import TaskPolicy

_WINDOWS, _PICTURED, _FRAME_PIXELS = 128, 4, 64
_MOST_STEPS = 1000


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """Root mean square errors, where item i is for i + 1 steps ahead.

    Observations are in the model's units: pixels span 1, and other values are the symlog of their scaled selves.
    """

    observation_error: list[float]
    unchanged_error: list[float]
    """That of guessing that the last observation seen never changes, which a useful model beats."""
    reward_error: list[float]
    windows: list[int]
    """How many stretches of an episode each figure rests on."""


def imagine(
    run: RunSource,
    *,
    env: EnvSource | None = None,
    data: DataSource | None = None,
    columns: Columns | None = None,
    task: TaskSource | None = None,
    episodes: int = 10,
    seed: int = 0,
    context: int = 5,
    horizon: int = 15,
    picture: str | os.PathLike[str] | None = None,
    agent: type[AgentConfig] | None = None,
    encoder: EncoderFactory | None = None,
) -> Prediction:
    """Show a run's world model `context` observations, then only the actions, and compare `horizon` steps of guesses.

    The episodes are those of `data`, or else fresh ones that the policy plays in `env`, exploring. Figures end early
    where the episodes do. `picture` names a new PNG file for strips of real frames, each above the imagined ones.
    """
    if min(context, horizon) < 1 or context + horizon > _MOST_STEPS:
        raise TillerError(f"context and horizon must each be at least 1, and together at most {_MOST_STEPS:,}.")
    if data is not None and env is not None:
        raise TillerError("Give logs (--data) or an environment (--env) to predict, not both.")
    policy, record = load_policy(run, agent=agent, encoder=encoder), Run(run).config
    policy = policy.policy if isinstance(policy, TaskPolicy) else policy
    if not isinstance(model := getattr(policy, "model", None), nn.WorldModel):
        raise TillerError(f"{os.fspath(run)} has no world model. Train one with `tiller train dreamer`.")
    if picture is not None and not model.images:
        raise TillerError("The observations hold no image to draw. Leave out --picture.")
    if picture is not None and Path(picture).exists():
        raise TillerError(f"{picture} exists, and nothing is overwritten. Choose another --picture.")
    if picture is not None and not (Path(picture).suffix.lower() == ".png" and Path(picture).parent.is_dir()):
        raise TillerError(f"--picture must name a .png file in a folder that exists, not {picture}.")
    with tempfile.TemporaryDirectory() as folder:
        if data is None:
            options = {"episodes": episodes, "seed": seed, "explore": True, "agent": agent, "encoder": encoder}
            data = load_dataset(collect(run, env=env, to=Path(folder) / "played-v0", **options))  # type: ignore[arg-type]
        log = as_dataset(data, columns, inherited_task(record, data, task))
        require_same_task(log.task, record if record.get("task") else None, "the run")
        log = agent_view(log) if record.get("task") else conform_to_specs(log, policy.specs, "the run")
        horizon = max(min(horizon, int(log.lengths.max()) + 1 - context), 1)
        sampler = SequenceSampler(log, SequenceSampling(batch_size=_WINDOWS, length=context + horizon))
        batch = sampler[_starts(sampler.sizes, context, horizon, np.random.default_rng(seed))]

    real, guessed, rewards = predict(model, batch, context)
    counted = ((batch.first[:, 1:].cumsum(1) == 0) & batch.observed[:, 1:])[:, context - 1 :]
    reach = int(counted.any(0).sum())
    if picture is not None:
        path = next(iter(model.images))
        longest = counted.sum(1).argsort(descending=True, stable=True)[:_PICTURED]
        shown = slice(context + int(counted[longest].sum(1).min()))
        spec = cast(Box, spec_leaves(policy.specs.observation)[path])
        pairs = channels_last(torch.stack([each[path][longest, shown] for each in (real, guessed)], 1), spec)
        stacked = spec.shape[0] if len(spec.shape) == 4 else record["env_options"]["frame_stack"] or 1
        _draw(pairs[..., -(pairs.shape[-1] // stacked) :], context).save(picture, "PNG")

    def error(left: Tensor, right: Tensor) -> list[float]:
        squares = (left - right).square().mean(-1)[:, context:].where(counted, 0)
        return (squares.sum(0) / counted.sum(0))[:reach].sqrt().tolist()

    truth, guess = (torch.cat([each[path].unsqueeze(-1).flatten(2) for path in real], -1) for each in (real, guessed))
    return Prediction(
        observation_error=error(truth, guess),
        unchanged_error=error(truth, truth[:, context - 1, None]),
        reward_error=error(batch.reward[..., None], rewards[..., None]),
        windows=counted.sum(0)[:reach].tolist(),
    )


@torch.no_grad()
def predict(
    model: nn.WorldModel, batch: Sequences, context: int
) -> tuple[dict[str, Tensor], dict[str, Tensor], Tensor]:
    """The real signals, then the model's signals and rewards, from the likeliest latents. It sees `context` steps."""
    real = model.signals(batch.observation)
    embeddings = model.embed({path: signal[:, :context] for path, signal in real.items()}, 2)
    actions = model.action_vector(model.scale_action(batch.previous_action)) * ~batch.first[..., None]
    states = [actions.new_zeros(len(actions), model.rssm.size)]
    for time, action in enumerate(actions.unbind(1)):
        if time < context:
            states.append(model.rssm.observe(states[-1], action, embeddings[:, time], sample=False)[0])
        else:
            states.append(model.rssm.imagine(states[-1], action, sample=False))
    reached = torch.stack(states[1:], 1)
    return real, model.decode(reached), model.reward(reached).mean


def _starts(sizes: np.ndarray, context: int, horizon: int, random: np.random.Generator) -> np.ndarray:
    """Places from which a whole window fits its episode, and the first place of episodes too short for that."""
    choices = np.where(sizes > context, np.maximum(sizes - context - horizon + 1, 1), 0)
    if not choices.any():
        raise TillerError(f"No episode has more than {context} observations. Lower --context.")
    ends = choices.cumsum()
    drawn = random.choice(ends[-1], min(ends[-1], _WINDOWS), replace=False)
    episode = np.searchsorted(ends, drawn, side="right")
    return (sizes.cumsum() - sizes)[episode] + drawn - (ends - choices)[episode]


def _draw(pairs: Tensor, context: int) -> PIL.Image.Image:
    """Strips of real and imagined frames, (N, 2, L, H, W, C). Those after the context have a red border."""
    frames = (pairs[..., [0, 1, 2] if pairs.shape[-1] >= 3 else [0, 0, 0]] + 0.5).clamp(0, 1)
    zoom = max(_FRAME_PIXELS // frames.shape[3], 1)
    frames = frames.repeat_interleave(zoom, 3).repeat_interleave(zoom, 4)
    *strips, height, width, _ = frames.shape
    tiles = frames.new_ones(*strips, height + 4, width + 4, 3)
    tiles[:, 1, context:, ..., 1:] = 0
    tiles[..., 2:-2, 2:-2, :] = frames
    sheet = tiles.permute(0, 1, 3, 2, 4, 5).flatten(3, 4).flatten(0, 2)
    return PIL.Image.fromarray((255 * sheet).round().byte().numpy())
