from tiller.core.trees import flatten_dotted, named_leaves, unflatten_dotted

TREE = {"b": (1, 2), "a": {"y.z": None, "x": 3}}


def test_dotted_paths_are_sorted_and_lead_back_to_the_tree():
    flat = flatten_dotted(TREE, "root")
    assert list(flat.items()) == [("root.a.x", 3), ("root.a.y.z", None), ("root.b", (1, 2))]
    assert unflatten_dotted(TREE, flat, "root") == TREE
    assert flatten_dotted(5) == {"": 5}


def test_named_leaves_open_tuples_too():
    assert named_leaves(TREE) == {"a.x": 3, "b.0": 1, "b.1": 2}
