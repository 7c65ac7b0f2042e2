import numpy as np
import pytest

from tiller.data.sampling.sum_tree import SumTree


@pytest.mark.parametrize("size", [4, 32, 33, 1025])
def test_rows_are_drawn_in_proportion_to_their_latest_weights(size):
    tree, rows = SumTree(size), np.array([0, size // 2, size - 1])
    tree[np.arange(size)] = 1e9
    tree[np.arange(size)] = 0
    tree[rows] = np.array([1e-9, 3e-9, 6e-9])
    drawn, counts = np.unique(tree.draw(10_000, np.random.default_rng(0)), return_counts=True)
    assert drawn.tolist() == rows.tolist()
    assert counts / 10_000 == pytest.approx([0.1, 0.3, 0.6], abs=0.02)
    assert tree[rows].tolist() == [1e-9, 3e-9, 6e-9]


@pytest.mark.parametrize(("chance", "row"), [(0.0, 70), (np.nextafter(1, 0), 40)])
def test_the_extreme_chances_never_land_on_a_weight_of_zero(chance, row):
    class Fixed:
        def random(self, shape):
            return np.full(shape, chance)

    tree = SumTree(100)
    tree[np.array([40, 70])] = 0.1
    assert tree.draw(1, Fixed()).tolist() == [row]
