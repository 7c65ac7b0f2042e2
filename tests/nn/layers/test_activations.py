import pytest
import torch

from tiller.nn.layers.activations import GEGLU


def test_geglu_gates_the_first_half_with_the_second():
    assert GEGLU()(torch.tensor([2.0, 3, 1, 0])).tolist() == pytest.approx([1.6826895, 0])
