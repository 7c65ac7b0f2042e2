"""Optimisers, schedules, target networks, and the bundle that saves and restores them."""

from tiller.optim.bundle import Bundle
from tiller.optim.discovery import find_modules, find_parameters, uncovered_parameters
from tiller.optim.flat import flat_gradients, flat_parameters, set_flat_gradients, set_flat_parameters
from tiller.optim.gradients import average_gradients, tree_add_, tree_mean, tree_sum
from tiller.optim.lamb import Lamb
from tiller.optim.optimizers import adam, copy_optimizer_state, minimize, reset_optimizer
from tiller.optim.schedules import Scheduler, cosine_decay, linear_decay, warmup
from tiller.optim.targets import TargetUpdater, hard_update, make_target, soft_update

__all__ = [
    "Bundle",
    "Lamb",
    "Scheduler",
    "TargetUpdater",
    "adam",
    "average_gradients",
    "copy_optimizer_state",
    "cosine_decay",
    "find_modules",
    "find_parameters",
    "flat_gradients",
    "flat_parameters",
    "hard_update",
    "linear_decay",
    "make_target",
    "minimize",
    "reset_optimizer",
    "set_flat_gradients",
    "set_flat_parameters",
    "soft_update",
    "tree_add_",
    "tree_mean",
    "tree_sum",
    "uncovered_parameters",
    "warmup",
]
