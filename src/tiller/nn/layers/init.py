"""Weight initialisation."""

import math
from typing import TypeVar

import torch
from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# The standard deviation that a standard normal has left once it is cut at +-2.
_STD_AFTER_CUT = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(2 * math.pi) / math.erf(math.sqrt(2)))
_WEIGHTED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (
    *(nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.SyncBatchNorm),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
)


def init_truncated_normal_(module: ModuleT, *, generator: torch.Generator | None = None) -> ModuleT:
    """Initialise, in place, the linear, convolution and norm layers anywhere in `module`, and return it.

    Weights are normal, cut at two deviations, with variance 2 / (fan in + fan out) after the cut (Glorot and Bengio
    2010). Norm weights become 1 and biases 0. Layers of other kinds are left alone.
    """
    for layer in module.modules():
        if isinstance(layer, _WEIGHTED):
            rows, columns, *kernel = layer.weight.shape
            std = math.sqrt(2 / ((rows + columns) * math.prod(kernel))) / _STD_AFTER_CUT
            nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std, generator=generator)
        elif not isinstance(layer, _NORMS):
            continue
        elif layer.weight is not None:
            nn.init.ones_(layer.weight)
        if (bias := getattr(layer, "bias", None)) is not None:
            nn.init.zeros_(bias)
    return module
