"""Specs, batch types, the two protocols, errors, and helpers for trees and processes."""

from typing import TYPE_CHECKING

from tiller._lazy import lazy_names
from tiller.core.config import Count, NonNegative, Positive, PositiveShare, Presets, Share, preset, settings
from tiller.core.distributed.ports import reserve_ports
from tiller.core.errors import NonFiniteError, RankLostError, TillerError
from tiller.core.messages import log_once, warn_once
from tiller.core.specs import Box, Discrete, MultiDiscrete, Spec, Specs, flat_size, require_actions, spec_leaves
from tiller.core.statistics import Moments, Statistics
from tiller.core.teams import Status, team_members
from tiller.core.trees import NAMESPACE, Tree, lookup

if TYPE_CHECKING:
    from tiller.core.batch_requests import (
        Replay,
        RolloutSampling,
        Sampling,
        SequenceSampling,
        TransitionSampling,
        WindowSampling,
    )
    from tiller.core.batches import Batch, Decision, Experience, Rollouts, Sequences, Step, Transitions, Update, Windows
    from tiller.core.distributed.collectives import mean_over_ranks, world_size
    from tiller.core.distributed.process_group import Worker, init_distributed
    from tiller.core.protocols import Agent, AgentConfig, EncoderFactory, Policy, Setup
    from tiller.core.runtime.mode import current_mode, execution_mode
    from tiller.core.runtime.periodic import Periodic, report_interval
    from tiller.core.runtime.seeding import (
        preserve_rng,
        rng_state,
        seed_everything,
        set_rng_state,
        use_deterministic_kernels,
    )
    from tiller.core.tensors import (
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
        zeros,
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
__getattr__, __dir__ = lazy_names(
    __name__,
    "batches",
    "distributed.process_group",
    "runtime.mode",
    "runtime.periodic",
    "protocols",
    "distributed.collectives",
    "batch_requests",
    "runtime.seeding",
    "tensors",
)
