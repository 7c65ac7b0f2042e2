"""Networks, distributions, scalers, noise and the fast compute path."""

from tiller.nn.critics import QFunction, ValueFunction, at_action
from tiller.nn.distributions import TanhDelta, TanhNormal, TwoHot
from tiller.nn.layers.activations import GEGLU
from tiller.nn.layers.cnn import ImageDecoder, ImageEncoder
from tiller.nn.layers.encoders import Encoder
from tiller.nn.layers.init import init_truncated_normal_
from tiller.nn.layers.kernels import Precision, choose_kernel
from tiller.nn.layers.linear import Linear, use_kernel
from tiller.nn.layers.mlp import MLP
from tiller.nn.layers.transformer import CausalTransformer
from tiller.nn.multi_agent.policy import TeamPolicy
from tiller.nn.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from tiller.nn.percentiles import PercentileRange
from tiller.nn.policies.decision_transformer import DecisionTransformer
from tiller.nn.policies.mlp import DeterministicPolicy, GreedyPolicy, MLPPolicy, legal_categorical
from tiller.nn.policies.random import RandomPolicy
from tiller.nn.scalers import ActionScaler, ObservationScaler, RewardScaler, RewardScaling, RunningScaler, scaled_spec
from tiller.nn.temperature import Temperature
from tiller.nn.world_model.model import TwoHotHead, WorldModel, WorldModelShape
from tiller.nn.world_model.policy import LatentPolicy
from tiller.nn.world_model.rssm import RSSM

__all__ = [
    "GEGLU",
    "MLP",
    "RSSM",
    "ActionScaler",
    "CausalTransformer",
    "DecisionTransformer",
    "DeterministicPolicy",
    "Encoder",
    "GaussianNoise",
    "GreedyPolicy",
    "ImageDecoder",
    "ImageEncoder",
    "LatentPolicy",
    "Linear",
    "MLPPolicy",
    "ObservationScaler",
    "OrnsteinUhlenbeckNoise",
    "PercentileRange",
    "Precision",
    "QFunction",
    "RandomPolicy",
    "RewardScaler",
    "RewardScaling",
    "RunningScaler",
    "TanhDelta",
    "TanhNormal",
    "TeamPolicy",
    "Temperature",
    "TwoHot",
    "TwoHotHead",
    "ValueFunction",
    "WorldModel",
    "WorldModelShape",
    "at_action",
    "choose_kernel",
    "init_truncated_normal_",
    "legal_categorical",
    "scaled_spec",
    "use_kernel",
]
