import json

import gymnasium as gym
import numpy as np
import optree
import pytest
import torch

from tiller import TillerError
from tiller.core import Box, Discrete, Step
from tiller.core.specs import flat_size, spec_from_json, spec_leaves, spec_to_json
from tiller.core.tensors import zeros
from tiller.core.trees import NAMESPACE, lookup
from tiller.envs import spec_from_space

ANGLE, GEAR, CAMERA = Box((2,), [-np.inf, 0], [1, np.inf]), Discrete(3, start=5), Box((4, 4, 3), 0, 255, "uint8")
SPEC = {"gear": GEAR, "arm": {"camera": CAMERA, "angle": ANGLE}}


def test_leaves_are_sorted_by_path_and_sized_as_a_network_sees_them():
    assert list(spec_leaves(SPEC).items()) == [("arm.angle", ANGLE), ("arm.camera", CAMERA), ("gear", GEAR)]
    assert spec_leaves(GEAR) == {"": GEAR}
    assert flat_size(SPEC) == 2 + 48 + 3
    assert CAMERA.is_image and not Box((4, 4, 3)).is_image


def test_lookup_follows_dots_and_names_a_missing_key():
    assert lookup(SPEC, "arm.angle") is ANGLE
    assert lookup({"tank": 1, "tank.level": 2}, "tank.level") == 2
    with pytest.raises(TillerError, match=r"'speed' is missing.*angle, camera"):
        lookup(SPEC, "arm.speed")


def test_zeros_have_the_shape_and_dtype_of_each_leaf():
    tree = zeros(SPEC, 2, 1)
    assert tree["gear"].tolist() == [[5], [5]] and tree["gear"].dtype == torch.int64
    assert tree["arm"]["angle"].tolist() == [[[0, 0]], [[0, 0]]]
    assert (tree["arm"]["camera"].shape, tree["arm"]["camera"].dtype) == ((2, 1, 4, 4, 3), torch.uint8)


def test_a_spec_survives_strict_json():
    back = spec_from_json(json.loads(json.dumps(spec_to_json(SPEC), allow_nan=False)))
    assert back == SPEC and back["arm"]["angle"] != Box((2,))
    assert (back["arm"]["angle"].low.tolist(), back["arm"]["angle"].high.tolist()) == ([-np.inf, 0], [1, np.inf])


def test_specs_from_gymnasium_spaces():
    space = gym.spaces.Dict([("z", gym.spaces.Discrete(3, start=5)), ("a", gym.spaces.Box(-2, 2, (1,)))])
    assert list(spec_from_space(space).items()) == [("a", Box((1,), -2, 2)), ("z", GEAR)]
    with pytest.raises(TillerError, match="Text"):
        spec_from_space(gym.spaces.Text(2))


@pytest.mark.parametrize(
    "make", [lambda: Box((2,), 1, 0), lambda: Box((2,), np.nan), lambda: Box((2, 2), [0, 0]), lambda: Discrete(0)]
)
def test_an_impossible_spec_is_refused(make):
    with pytest.raises(TillerError):
        make()


def test_a_batch_is_a_tree_that_keeps_its_type():
    step = Step(observation={"a": torch.tensor([1.0, 2])}, reward=torch.tensor([3.0, 4]))
    last = optree.tree_map(lambda leaf: leaf[-1], step, namespace=NAMESPACE)
    assert (type(last), last.observation["a"], last.reward, last.action_mask) == (Step, 2, 4, None)


def test_names_and_labels_are_saved_but_do_not_set_specs_apart():
    spec = {"tank": Box((2,), names=["level", "heat"]), "mode": Discrete(2, labels=("off", 30))}
    back = spec_from_json(json.loads(json.dumps(spec_to_json(spec))))
    assert (back["tank"].names, back["mode"].labels) == (("level", "heat"), ("off", 30))
    assert back == {"tank": Box((2,)), "mode": Discrete(2)}
    assert (str(back["tank"]), str(back["mode"])) == (str(Box((2,))), str(Discrete(2)))


@pytest.mark.parametrize(
    "make", [lambda: Box((2,), names=["a"]), lambda: Box((2,), names=["a", "a"]), lambda: Discrete(2, labels=("a",))]
)
def test_names_and_labels_must_be_one_each(make):
    with pytest.raises(TillerError, match=r"names|labels"):
        make()
