"""Functions over trees: tensors or arrays nested in dicts, lists, tuples and registered dataclasses.

`None` is an empty subtree and passes through. For anything not here, call optree with `namespace=NAMESPACE`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar, dataclass_transform

import numpy.typing as npt
import optree

from tiller.core.errors import TillerError

Tree: TypeAlias = Any
Array: TypeAlias = npt.NDArray[Any]
NAMESPACE = "tiller"
_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def tree_dataclass(cls: type[_T]) -> type[_T]:
    """Make `cls` a frozen, keyword-only dataclass that the functions here treat as a tree."""
    kind: Any = dataclasses.dataclass(cls, frozen=True, kw_only=True)
    names = tuple(field.name for field in dataclasses.fields(kind))

    # Optree's own dataclasses are slower, and each step of a run opens and closes several.
    def flatten(tree: Any) -> tuple[Any, None, tuple[str, ...]]:
        return map(tree.__dict__.__getitem__, names), None, names

    def unflatten(_: Any, children: Any) -> Any:
        tree = object.__new__(kind)
        tree.__dict__.update(zip(names, children, strict=False))
        return tree

    optree.register_pytree_node(kind, flatten, unflatten, path_entry_type=optree.GetAttrEntry, namespace=NAMESPACE)
    return kind


def map_tree(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """`optree.tree_map` in Tiller's namespace."""
    return optree.tree_map(function, tree, *others, namespace=NAMESPACE)


def flatten_dotted(tree: Tree, root: str = "", *, sort: bool = True) -> dict[str, Any]:
    """The values of nested dicts by their dotted paths under `root`. Anything but a dict is a value."""
    if not isinstance(tree, Mapping):
        return {root: tree}
    parts = (flatten_dotted(tree[key], _join(root, key), sort=sort) for key in (sorted(tree) if sort else tree))
    return {path: leaf for part in parts for path, leaf in part.items()}


def unflatten_dotted(like: Tree, values: Mapping[str, Any], root: str = "") -> Tree:
    """The inverse of `flatten_dotted`, given any tree with the same keys."""
    if not isinstance(like, Mapping):
        return values[root]
    return {key: unflatten_dotted(like[key], values, _join(root, key)) for key in sorted(like)}


def named_leaves(tree: Tree, root: str = "") -> dict[str, Any]:
    """As `flatten_dotted`, but lists, tuples and dataclasses are opened too."""
    paths, leaves, _ = optree.tree_flatten_with_path(tree, namespace=NAMESPACE)
    return {_join(root, *path): leaf for path, leaf in zip(paths, leaves, strict=True)}


def _join(root: str, *keys: object) -> str:
    return ".".join(map(str, [root, *keys] if root else keys))


def lookup(tree: Any, path: str) -> Any:
    """The part of a spec, or of any string-keyed tree, at a dotted path such as "arm.angle"."""
    if not path:
        return tree
    for key in tree if isinstance(tree, Mapping) else ():
        # Matching whole keys lets a key hold dots of its own, as sensor names often do.
        if path == key or (path.startswith(f"{key}.") and isinstance(tree[key], Mapping)):
            return lookup(tree[key], path[len(key) + 1 :])
    held = f"the keys are {', '.join(sorted(tree))}" if isinstance(tree, Mapping) else "a dict was expected"
    raise TillerError(f"The key '{path}' is missing: {held}.")
