"""Action spaces that agents cannot take as they are, and the flat actions that stand for them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.core.specs import Box, Discrete, Leaf, MultiDiscrete, spec_from_json, spec_to_json
from tiller.core.trees import Array, Tree


@dataclass(frozen=True)
class DeclaredAction:
    """A Gymnasium space as plain data. A flat action holds its elements in order, with a Dict's keys sorted."""

    kind: str
    """The name of Gymnasium's class."""
    values: Box | None = None
    """The shape, the dtype, and the least and greatest value of each element. A Dict or a Tuple has none."""
    parts: Mapping[str, "DeclaredAction"] = field(default_factory=dict)
    """What a Dict or a Tuple holds. The keys of a Tuple are "0", "1" and so on."""

    def __str__(self) -> str:
        if self.values:
            return f"{self.kind}{self.values.shape or ''}"
        return f"{self.kind}({', '.join(f'{key}: {part}' for key, part in self._ordered())})"

    @property
    def is_plain(self) -> bool:
        """Whether the space contains a policy's own actions, which are float32 or a flat run of int64."""
        if self.values is None or self.kind == "MultiBinary":
            return False
        if self.kind == "Box":
            return self.values.dtype in ("float32", "float64")
        return self.values.dtype == "int64" and len(self.values.shape) < 2

    @property
    def spec(self) -> Leaf:
        """The flat action, which agents learn."""
        leaves = list(self._leaves("action"))
        continuous = [path for path, kind, _ in leaves if kind == "Box"]
        if discrete := continuous and [path for path, kind, _ in leaves if kind != "Box"]:
            raise TillerError(
                f"No agent mixes continuous actions ({listed(continuous)}) with discrete ones ({listed(discrete)})."
                " Make them one kind with a gymnasium.ActionWrapper, such as by dividing each range into steps."
            )
        if not leaves:
            raise TillerError("The action space is empty.")
        low, high = (np.concatenate([getattr(box, end).ravel() for *_, box in leaves]) for end in ("low", "high"))
        if continuous:
            shape = self.values.shape if self.values else low.shape
            return Box(shape, low.reshape(shape), high.reshape(shape))
        sizes, starts = (high - low + 1).astype(int).tolist(), low.astype(int).tolist()
        if len(leaves) == 1 and leaves[0][1] == "Discrete":
            return Discrete(sizes[0], starts[0])
        return MultiDiscrete(tuple(sizes), tuple(starts))

    def unflatten(self, flat: Any, batch: tuple[int, ...] = ()) -> Tree:
        """Flat actions with the leading shape `batch`, as the space contains them. A Box of integers is rounded."""
        rows = np.reshape(flat, (*batch, -1))
        if box := self.values:
            rounded = np.rint(rows) if np.dtype(box.dtype).kind != "f" else rows
            action = np.asarray(rounded.reshape((*batch, *box.shape)).clip(box.low, box.high), box.dtype)
            return action[()] if self.kind == "Discrete" else action
        keys, parts = zip(*self._ordered(), strict=True)
        pieces = np.split(rows, np.cumsum([part._size for part in parts[:-1]], dtype=int), -1)
        actions = [part.unflatten(piece, batch) for part, piece in zip(parts, pieces, strict=True)]
        return dict(zip(keys, actions, strict=True)) if self.kind == "Dict" else tuple(actions)

    def flatten(self, actions: Tree) -> Array:
        """A batch of actions as rows, (N, K). A Tuple's parts come as a dict, by their keys."""
        if self.values:
            return np.reshape(actions, (len(actions), -1))
        return np.concatenate([part.flatten(actions[key]) for key, part in self._ordered()], 1)

    def flatten_mask(self, mask: Any) -> Array:
        """The flags of every choice end to end, from a mask that is nested as the space is."""
        if isinstance(mask, Mapping) and mask.keys() == self.parts.keys():
            return np.concatenate([part.flatten_mask(mask[key]) for key, part in self._ordered()])
        if isinstance(mask, Mapping) or (self.kind == "Dict" and len(self.parts) > 1):  # Its order would be a guess.
            raise TillerError(f"The action_mask must have the keys of the action, which is {self}.")
        if self.kind == "Tuple" and isinstance(mask, tuple | list) and len(mask) == len(self.parts):
            return self.flatten_mask(dict(zip(self._keys, mask, strict=True)))
        return end_to_end(mask)

    def to_json(self) -> dict[str, Any]:
        if self.values:
            return {"kind": self.kind, "values": spec_to_json(self.values)}
        return {"kind": self.kind, "parts": {key: part.to_json() for key, part in self._ordered()}}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "DeclaredAction":
        if "values" in data:
            return cls(data["kind"], cast(Box, spec_from_json(data["values"])))
        return cls(data["kind"], parts={key: cls.from_json(part) for key, part in data["parts"].items()})

    @property
    def _keys(self) -> list[str]:
        return sorted(self.parts, key=int if self.kind == "Tuple" else str)

    @property
    def _size(self) -> int:
        return sum(math.prod(box.shape) for *_, box in self._leaves(""))

    def _ordered(self) -> list[tuple[str, "DeclaredAction"]]:
        return [(key, self.parts[key]) for key in self._keys]

    def _leaves(self, path: str) -> Iterator[tuple[str, str, Box]]:
        if self.values:
            yield path, self.kind, self.values
        for key, part in self._ordered():
            yield from part._leaves(f"{path}.{key}")


def end_to_end(mask: Any) -> Array:
    if isinstance(mask, tuple | list):
        return np.concatenate([end_to_end(part) for part in mask])
    return np.ravel(mask).astype(bool)
