"""Stateless tensor maths. Time, actions and bins are on the last axis, after any leading batch shape."""

from tiller.ops.losses import advantage_weights, expectile_loss, masked_mean, quantile_loss
from tiller.ops.masking import best_index, best_one_hot, masked_log_softmax, masked_softmax
from tiller.ops.returns import (
    Advantages,
    NStepReturns,
    NStepRewards,
    gae,
    lambda_return,
    n_step_return,
    n_step_rewards,
    returns_to_go,
)
from tiller.ops.sampling import (
    epsilon_greedy,
    gumbel_noise,
    gumbel_softmax,
    ornstein_uhlenbeck_step,
    straight_through_categorical,
    target_entropy,
)
from tiller.ops.second_order import conjugate_gradient, hessian_vector_product
from tiller.ops.transforms import geglu, symexp, symlog
from tiller.ops.two_hot import two_hot_bins, two_hot_decode, two_hot_encode

__all__ = [
    "Advantages",
    "NStepReturns",
    "NStepRewards",
    "advantage_weights",
    "best_index",
    "best_one_hot",
    "conjugate_gradient",
    "epsilon_greedy",
    "expectile_loss",
    "gae",
    "geglu",
    "gumbel_noise",
    "gumbel_softmax",
    "hessian_vector_product",
    "lambda_return",
    "masked_log_softmax",
    "masked_mean",
    "masked_softmax",
    "n_step_return",
    "n_step_rewards",
    "ornstein_uhlenbeck_step",
    "quantile_loss",
    "returns_to_go",
    "straight_through_categorical",
    "symexp",
    "symlog",
    "target_entropy",
    "two_hot_bins",
    "two_hot_decode",
    "two_hot_encode",
]
