"""What an episode is taken to earn after its last step, as an addition to that step's reward."""

import torch
from torch import Tensor

from tiller.core.batch_requests import StoreSampling, TransitionSampling


def termination_tail(request: StoreSampling) -> float:
    if isinstance(request, TransitionSampling) and request.absorbing and request.reward_scaler:
        return float(request.reward_scaler(torch.zeros(()))) * _later_steps(request.gamma)
    return 0.0


def truncation_tail(request: StoreSampling, worst_reward: Tensor) -> Tensor:
    """For returns-to-go, from each episode's worst scaled reward."""
    if isinstance(request, TransitionSampling) and request.pessimistic_tail:
        return worst_reward.clamp(max=0) * _later_steps(request.gamma)
    return torch.zeros_like(worst_reward)


def _later_steps(gamma: float) -> float:
    """gamma + gamma^2 + ..., or 0 without a discount, since no finite number would do."""
    return gamma / (1 - gamma) if gamma < 1 else 0.0
