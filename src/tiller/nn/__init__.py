"""Networks, distributions, scalers, noise and the fast compute path."""

from tiller.nn.critics import QFunction, ValueFunction
from tiller.nn.decision_transformer import DecisionTransformer
from tiller.nn.distributions import TanhDelta, TanhNormal, TwoHot
from tiller.nn.encoders import Encoder
from tiller.nn.images import ImageDecoder, ImageEncoder
from tiller.nn.init import init_truncated_normal_
from tiller.nn.kernels import Precision, choose_kernel
from tiller.nn.layers import GEGLU
from tiller.nn.linear import Linear, use_kernel
from tiller.nn.mlp import MLP
from tiller.nn.noise import GaussianNoise, OrnsteinUhlenbeckNoise
from tiller.nn.policies import MLPPolicy, legal_categorical
from tiller.nn.scalers import ActionScaler, ObservationScaler, RewardScaler, RewardScaling, scaled_spec
from tiller.nn.transformer import CausalTransformer

__all__ = [
    "GEGLU",
    "MLP",
    "ActionScaler",
    "CausalTransformer",
    "DecisionTransformer",
    "Encoder",
    "GaussianNoise",
    "ImageDecoder",
    "ImageEncoder",
    "Linear",
    "MLPPolicy",
    "ObservationScaler",
    "OrnsteinUhlenbeckNoise",
    "Precision",
    "QFunction",
    "RewardScaler",
    "RewardScaling",
    "TanhDelta",
    "TanhNormal",
    "TwoHot",
    "ValueFunction",
    "choose_kernel",
    "init_truncated_normal_",
    "legal_categorical",
    "scaled_spec",
    "use_kernel",
]
