"""Specs: the shape, type and range of observations, actions and rewards, as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt

from tiller.core.errors import TillerError
from tiller.core.trees import flatten_dotted

if TYPE_CHECKING:
    from tiller.core.declared_action import DeclaredAction

Label: TypeAlias = str | int | float


@dataclass(frozen=True, init=False, eq=False)
class Box:
    """An array of numbers of one `shape`, each within [`low`, `high`]. A single bound serves every element.

    `names`, if given, say what each element of a vector is. They play no part in comparing specs.
    """

    shape: tuple[int, ...]
    low: npt.NDArray[np.float64]
    high: npt.NDArray[np.float64]
    dtype: str
    names: tuple[str, ...]

    def __init__(
        self,
        shape: tuple[int, ...],
        low: npt.ArrayLike = -math.inf,
        high: npt.ArrayLike = math.inf,
        dtype: npt.DTypeLike = "float32",
        names: Sequence[str] = (),
    ) -> None:
        object.__setattr__(self, "shape", tuple(map(int, shape)))
        object.__setattr__(self, "dtype", np.dtype(dtype).name)
        object.__setattr__(self, "names", tuple(names))
        if names and (self.shape != (len(names),) or len(set(names)) != len(names)):
            raise TillerError(f"A box of shape {self.shape} cannot have the names {self.names}: give one an element.")
        for name, given in (("low", low), ("high", high)):
            bound = np.array(given, dtype=np.float64)
            if bound.shape not in ((), self.shape):
                raise TillerError(f"{name} has shape {bound.shape}, but the box has shape {self.shape}.")
            object.__setattr__(self, name, np.broadcast_to(bound, self.shape))
        if not (self.low <= self.high).all():
            raise TillerError(f"low must not exceed high, got {low!r} and {high!r}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Box) and _box_to_json(self) == _box_to_json(other)

    def __str__(self) -> str:
        return f"continuous with shape {self.shape}"

    @property
    def is_image(self) -> bool:
        """Whether this is a picture: bytes, with two spatial axes and up to two for channels and stacked frames.

        With other than three axes, it must be at least 8x8 and able to reach 255. Otherwise it is a table of codes.
        """
        if self.dtype != "uint8" or len(self.shape) not in (2, 3, 4):
            return False
        return len(self.shape) == 3 or bool(min(self.shape[height_axis(self) :][:2]) >= 8 and self.high.max() >= 255)


class ChannelsLastBox(Box):
    """Bytes as release 0.1.0 took them, whose runs keep their networks: only (height, width, channels) is an image."""

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3


def height_axis(image: Box) -> int:
    """The axis of an image's height, which that of its width follows. They are the largest neighbouring pair."""

    def likelihood(axis: int) -> float:
        height, width, *rest = image.shape[axis:]
        # Square frames are the most common, and so are channels after the width.
        return min(height, width) * (2 if height == width else 1) * (1.9 if rest else 1)

    return 0 if isinstance(image, ChannelsLastBox) else max(range(len(image.shape) - 1), key=likelihood)


class PolicyBounds(Box):
    """Bounds that hold for a policy but not for the logs. A logged action past them is not clipped."""


@dataclass(frozen=True)
class Discrete:
    """One of the `n` integers from `start` upwards.

    `labels`, if given, are what a log called each of them, in order. They play no part in comparing specs.
    """

    n: int
    start: int = 0
    labels: tuple[Label, ...] = field(default=(), compare=False)

    def __post_init__(self) -> None:
        if self.n < 1:
            raise TillerError(f"A discrete spec needs at least one value, got n={self.n}.")
        if self.labels and not len(set(self.labels)) == len(self.labels) == self.n:
            raise TillerError(f"A discrete spec of {self.n} values needs as many different labels, got {self.labels}.")

    def __str__(self) -> str:
        return f"discrete from {self.start} to {self.start + self.n - 1}"


@dataclass(frozen=True)
class MultiDiscrete:
    """Several choices at once, shaped (K,): the k-th is one of the `sizes[k]` integers from `starts[k]` upwards."""

    sizes: tuple[int, ...]
    starts: tuple[int, ...]

    def __post_init__(self) -> None:
        if len(self.sizes) != len(self.starts) or min(self.sizes, default=0) < 1:
            raise TillerError(f"Each choice needs a positive size and a start, got {self.sizes} and {self.starts}.")

    def __str__(self) -> str:
        return f"multi-discrete with sizes {self.sizes} from {self.starts}"

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.sizes),)


Leaf: TypeAlias = Box | Discrete | MultiDiscrete
Spec: TypeAlias = Leaf | Mapping[str, "Spec"]


@dataclass(frozen=True, kw_only=True)
class Specs:
    """What a policy sees, does and earns, in the environment's own units."""

    observation: Spec
    action: Spec
    reward: Spec = field(default_factory=lambda: Box(()))
    declared_action: "DeclaredAction | None" = field(default=None, compare=False)
    """Set by Tiller where `action` is the flat form of another space, such as a Dict. Agents need not read it."""


def spec_leaves(spec: Spec) -> dict[str, Leaf]:
    """Every leaf by its dotted path, sorted by key, so the order of a dict never matters. A lone leaf's path is ""."""
    return flatten_dotted(spec)


def describe_spec(spec: Spec) -> str:
    """A spec in words, leaving out bounds and dtypes."""
    return ", ".join(f"{path}: {leaf}" if path else str(leaf) for path, leaf in spec_leaves(spec).items())


def flat_size(spec: Spec) -> int:
    """The length of the vector a network sees: every element of each box, and a one-hot for each discrete leaf."""
    if isinstance(spec, Mapping):
        return sum(map(flat_size, spec.values()))
    if isinstance(spec, MultiDiscrete):
        return sum(spec.sizes)
    return spec.n if isinstance(spec, Discrete) else math.prod(spec.shape)


def require_actions(specs: Specs, agent: str, *kinds: type[Leaf]) -> None:
    """Refuse, in the name of `agent`, an action spec that is none of `kinds`."""
    if isinstance(specs.reward, Mapping):
        raise TillerError(f"{agent} is for a lone agent, and this environment has a team. Use maddpg.")
    if not isinstance(specs.action, kinds):
        names = {Box: "continuous", Discrete: "discrete", MultiDiscrete: "multi-discrete"}
        found = "a dict" if isinstance(specs.action, Mapping) else specs.action
        raise TillerError(f"{agent} needs {' or '.join(names[kind] for kind in kinds)} actions, but these are {found}.")


def observed_mask(observations: Mapping[str, Any]) -> Any:
    """The legal actions that a batch of dict observations holds. Of stacked frames, only the newest counts."""
    masks = observations["action_mask"]
    return masks[:, -1] if masks.ndim == 3 else masks


def spec_to_json(spec: Spec) -> dict[str, Any]:
    """A spec as strict JSON data, with null for an infinite bound."""
    if isinstance(spec, Mapping):
        return {"type": "dict", "items": {key: spec_to_json(spec[key]) for key in sorted(spec)}}
    if isinstance(spec, Discrete):
        return {"type": "discrete", "n": spec.n, "start": spec.start} | (
            {"labels": list(spec.labels)} if spec.labels else {}
        )
    if isinstance(spec, MultiDiscrete):
        return {"type": "multi-discrete", "sizes": list(spec.sizes), "starts": list(spec.starts)}
    return _box_to_json(spec) | ({"names": list(spec.names)} if spec.names else {})


def spec_from_json(data: Mapping[str, Any]) -> Spec:
    """The inverse of `spec_to_json`."""
    if data["type"] == "dict":
        return {key: spec_from_json(item) for key, item in data["items"].items()}
    if data["type"] == "discrete":
        return Discrete(data["n"], data["start"], tuple(data.get("labels", ())))
    if data["type"] == "multi-discrete":
        return MultiDiscrete(tuple(data["sizes"]), tuple(data["starts"]))
    low, high = np.array(data["low"], dtype=float), np.array(data["high"], dtype=float)
    low, high = np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)
    return Box(tuple(data["shape"]), low, high, data["dtype"], data.get("names", ()))


def _box_to_json(spec: Box) -> dict[str, Any]:
    low, high = _bound_to_json(spec.low), _bound_to_json(spec.high)
    return {"type": "box", "shape": list(spec.shape), "low": low, "high": high, "dtype": spec.dtype}


def _bound_to_json(bound: npt.NDArray[np.float64]) -> Any:
    if len(distinct := np.unique(bound)) == 1:
        bound = distinct[0]
    return np.where(np.isinf(bound), np.array(None), bound).tolist()
