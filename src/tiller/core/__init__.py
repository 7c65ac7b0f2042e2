"""Specs, batch types, the two protocols, errors, and helpers for trees and processes."""

from tiller.core.batches import Batch, Decision, Experience, Rollouts, Sequences, Step, Transitions, Update, Windows
from tiller.core.config import Count, NonNegative, Positive, PositiveShare, Presets, Share, preset, settings
from tiller.core.distributed import Worker, init_distributed
from tiller.core.errors import NonFiniteError, RankLostError, TillerError
from tiller.core.mode import current_mode, execution_mode
from tiller.core.once import log_once, warn_once
from tiller.core.pacing import Periodic, report_interval
from tiller.core.ports import reserve_ports
from tiller.core.protocols import Agent, AgentConfig, EncoderFactory, Policy, Setup
from tiller.core.ranks import mean_over_ranks, world_size
from tiller.core.sampling import Replay, RolloutSampling, Sampling, SequenceSampling, TransitionSampling, WindowSampling
from tiller.core.seeding import preserve_rng, rng_state, seed_everything, set_rng_state, use_deterministic_kernels
from tiller.core.specs import (
    Box,
    Discrete,
    MultiDiscrete,
    Spec,
    Specs,
    flat_size,
    lookup,
    require_actions,
    spec_leaves,
    zeros,
)
from tiller.core.statistics import Moments, Statistics
from tiller.core.teams import Status, team_members
from tiller.core.trees import (
    NAMESPACE,
    Tree,
    batch_shape,
    check_finite,
    detach,
    match_rank,
    merge_leading,
    repeat_new_axis,
    reset_state,
    to_numpy,
    to_torch,
    tree_device,
)

__all__ = [
    "NAMESPACE",
    "Agent",
    "AgentConfig",
    "Batch",
    "Box",
    "Count",
    "Decision",
    "Discrete",
    "EncoderFactory",
    "Experience",
    "Moments",
    "MultiDiscrete",
    "NonFiniteError",
    "NonNegative",
    "Periodic",
    "Policy",
    "Positive",
    "PositiveShare",
    "Presets",
    "RankLostError",
    "Replay",
    "RolloutSampling",
    "Rollouts",
    "Sampling",
    "SequenceSampling",
    "Sequences",
    "Setup",
    "Share",
    "Spec",
    "Specs",
    "Statistics",
    "Status",
    "Step",
    "TillerError",
    "TransitionSampling",
    "Transitions",
    "Tree",
    "Update",
    "WindowSampling",
    "Windows",
    "Worker",
    "batch_shape",
    "check_finite",
    "current_mode",
    "detach",
    "execution_mode",
    "flat_size",
    "init_distributed",
    "log_once",
    "lookup",
    "match_rank",
    "mean_over_ranks",
    "merge_leading",
    "preserve_rng",
    "preset",
    "repeat_new_axis",
    "report_interval",
    "require_actions",
    "reserve_ports",
    "reset_state",
    "rng_state",
    "seed_everything",
    "set_rng_state",
    "settings",
    "spec_leaves",
    "team_members",
    "to_numpy",
    "to_torch",
    "tree_device",
    "use_deterministic_kernels",
    "warn_once",
    "world_size",
    "zeros",
]
