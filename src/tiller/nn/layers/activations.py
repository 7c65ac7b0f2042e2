"""Small layers that torch lacks. To reshape, use `torch.nn.Unflatten(-1, shape)` and `torch.nn.Flatten(-n)`."""

from torch import Tensor, nn

from tiller import ops


class GEGLU(nn.Module):
    """a GELU(b), where a and b are the halves of the last axis: (..., 2N) to (..., N) (Shazeer 2020)."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.geglu(x)
