import warnings

import numpy as np
import optree.dataclasses
import pytest
import torch
from hypothesis import given
from hypothesis.extra import numpy as arrays
from torch import distributions as td

from tiller.core import NAMESPACE, tensors
from tiller.core.errors import NonFiniteError, TillerError


@optree.dataclasses.dataclass(namespace=NAMESPACE)
class Pair:
    left: object
    right: object = None


@given(arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)))
def test_round_trip_keeps_values_and_dtype_in_either_byte_order(array):
    back = tensors.to_numpy(tensors.to_torch({"a": [Pair(array)]}))["a"][0]
    np.testing.assert_array_equal(back.left, array)
    assert (back.left.dtype.name, back.left.shape, back.right) == (array.dtype.name, array.shape, None)


def test_to_torch_keeps_bytes_and_large_integers():
    assert tensors.to_torch(np.zeros(2, np.uint8), "meta").dtype == torch.uint8
    assert tensors.to_torch(np.zeros(2), "meta").is_meta
    assert [leaf.item() for leaf in tensors.to_torch([np.array(2**53 + 1), 2**53 + 1])] == [2**53 + 1] * 2
    scalars = tensors.to_torch((np.float64(1), 1.0, True, np.True_))
    assert [leaf.dtype for leaf in scalars] == [torch.float64, torch.float32, torch.bool, torch.bool]
    with pytest.raises(TillerError, match="Only numbers"):
        tensors.to_torch({"name": "left"})


def test_to_torch_takes_awkward_layouts():
    grid = np.arange(6.0).reshape(2, 3)
    field = np.array([(1, 2.0), (3, 4.0)], dtype="u1,f4")["f1"]
    read_only = np.broadcast_to(grid, grid.shape)
    with warnings.catch_warnings(action="error"):
        for array in (grid[:, ::-1], np.asfortranarray(grid), read_only, field):
            assert tensors.to_torch(array).tolist() == array.tolist()
    tensors.to_torch(read_only).zero_()
    assert grid.sum() == 15


def test_tensors_that_need_gradients():
    x = torch.ones(2, requires_grad=True)
    assert tensors.to_torch({"x": x})["x"] is x
    assert tensors.to_numpy(x * 2).tolist() == [2, 2]
    assert tensors.to_numpy(x.bfloat16()).dtype == np.float32


def test_shape_helpers():
    tree = {"a": torch.arange(6).view(2, 3), "b": Pair(torch.zeros(2, 3, 4))}
    assert (tensors.batch_shape(tree), tensors.batch_shape(tree, 2)) == ((2,), (2, 3))
    assert tensors.tree_device(tree) == torch.device("cpu")
    merged = tensors.merge_leading(tree)
    assert (merged["a"].tolist(), merged["b"].left.shape) == ([0, 1, 2, 3, 4, 5], (6, 4))
    assert tensors.repeat_new_axis(torch.tensor([1, 2]), 2).tolist() == [[1, 2], [1, 2]]
    assert tensors.repeat_new_axis(torch.tensor([1, 2]), 3, dim=-1).tolist() == [[1, 1, 1], [2, 2, 2]]
    assert tensors.match_rank(torch.zeros(2), torch.zeros(2, 3, 4)).shape == (2, 1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tensors.batch_shape({"a": x, "b": x.T}), r"a \(2, 3\), b \(3, 2\)"),
        (lambda x: tensors.batch_shape(x, 3), "first 3 axes"),
        (lambda x: tensors.batch_shape({}), "no leaves"),
        (lambda x: tensors.tree_device([x, x.to("meta")]), "cpu, meta"),
        (lambda x: tensors.merge_leading([x, x.T]), "first 2 axes"),
        (lambda x: tensors.merge_leading(x, 0), "at least 1"),
        (lambda x: tensors.repeat_new_axis(x, -1), "negative"),
        (lambda x: tensors.match_rank(x[0], x), "does not begin"),
        (lambda x: tensors.reset_state(x, x[:1], torch.ones(2)), "initial value"),
        (lambda x: tensors.reset_state(x, x, torch.ones(2, 1)), "does not begin"),
        (lambda x: tensors.reset_state({"a": x}, {"b": x}, torch.ones(2)), "key"),
    ],
)
def test_mismatches_are_refused(call, message):
    with pytest.raises(TillerError, match=message):
        call(torch.zeros(2, 3))


def test_reset_state_replaces_flagged_rows_even_if_they_hold_nan():
    state = Pair({"h": torch.tensor([[torch.nan, 2], [3, 4]]), "t": torch.tensor([5, 6])})
    initial = Pair({"t": torch.zeros(2), "h": torch.ones(2, 2)})
    result = tensors.reset_state(state, initial, torch.tensor([True, False])).left
    assert (result["h"].tolist(), result["t"].tolist()) == ([[1, 1], [3, 4]], [0, 6])
    assert result["t"].dtype == torch.int64
    assert state.left["t"].tolist() == [5, 6]
    assert tensors.reset_state(None, None, torch.ones(2)) is None


def test_reset_state_reads_nothing_and_is_differentiable():
    valueless = torch.empty(2, 3, 4, device="meta")
    assert tensors.reset_state(valueless, valueless, valueless[..., 0]).shape == (2, 3, 4)
    inputs = tuple(torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda a, b: tensors.reset_state(a, b, torch.tensor([True, False])), inputs)


def test_tree_maths_compiles_as_one_graph():
    def run(state, initial, mask):
        state = tensors.reset_state(state, initial, mask)
        return tensors.detach(tensors.merge_leading(tensors.repeat_new_axis(state, 2)))

    state, initial = ({"h": Pair(torch.full((2, 1), value))} for value in (1.0, 7.0))
    result = torch.compile(run, fullgraph=True, backend="aot_eager")(state, initial, torch.tensor([False, True]))
    assert result["h"].left.tolist() == [[1], [7], [1], [7]]


@pytest.mark.parametrize(
    "build",
    [
        lambda x: td.Independent(td.Normal(x, x.exp()), 1),
        lambda x: td.OneHotCategorical(logits=x),
        lambda x: td.Beta(x.exp(), x.exp()),
        lambda x: td.MixtureSameFamily(td.Categorical(logits=x), td.Normal(x, 1.0)),
        lambda x: td.TransformedDistribution(td.Normal(x, 1.0), [td.TanhTransform(), td.AffineTransform(x, 2.0)]),
        lambda x: td.TransformedDistribution(td.Normal(x, 1.0), td.AffineTransform(x, 2.0).inv),
    ],
)
def test_detach_cuts_distributions_and_leaves_the_original(build):
    x = torch.tensor([0.1, -0.3], requires_grad=True)
    original = build(x)
    sample = original.sample()
    expected = original.log_prob(sample)
    cut = tensors.detach({"dist": original, "x": x, "name": "kept"})
    assert torch.equal(cut["dist"].log_prob(sample), expected)
    assert not cut["dist"].log_prob(sample).requires_grad
    assert (cut["x"].requires_grad, cut["name"]) == (False, "kept")
    assert original.log_prob(sample).requires_grad


def test_check_finite_names_each_bad_leaf():
    tree = {"a": [torch.ones(1), torch.tensor(torch.inf)], "b": Pair(np.array([np.nan]), 3), "c": -np.inf, "d": "text"}
    with pytest.raises(NonFiniteError, match=r"in a\.1, b\.left, c\.$"):
        tensors.check_finite(tree)
    assert tensors.check_finite([torch.full((4,), 3e38), None]) is None
