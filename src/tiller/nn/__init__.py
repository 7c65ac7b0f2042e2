"""Networks, distributions, scalers, noise and the fast compute path."""

from tiller.nn.critics import QFunction, ValueFunction, at_action
from tiller.nn.decision_transformer import DecisionTransformer
from tiller.nn.distributions import TanhDelta, TanhNormal, TwoHot
from tiller.nn.encoders import Encoder
from tiller.nn.images import ImageDecoder, ImageEncoder
from tiller.nn.init import init_truncated_normal_
from tiller.nn.kernels import Precision, choose_kernel
from tiller.nn.latent_policy import LatentPolicy
from tiller.nn.layers import GEGLU
from tiller.nn.linear import Linear, use_kernel
from tiller.nn.mlp import MLP
from tiller.nn.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from tiller.nn.percentiles import PercentileRange
from tiller.nn.policies import DeterministicPolicy, GreedyPolicy, MLPPolicy, legal_categorical
from tiller.nn.random_policy import RandomPolicy
from tiller.nn.rssm import RSSM
from tiller.nn.scalers import ActionScaler, ObservationScaler, RewardScaler, RewardScaling, RunningScaler, scaled_spec
from tiller.nn.team_policy import TeamPolicy
from tiller.nn.temperature import Temperature
from tiller.nn.transformer import CausalTransformer
from tiller.nn.world_model import TwoHotHead, WorldModel, WorldModelShape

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
