"""One dataset from several, under spaces that hold them all."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tiller.core.errors import TillerError
from tiller.core.messages import listed
from tiller.core.specs import Box, Discrete, Leaf, Spec
from tiller.core.trees import Array, map_tree
from tiller.data.action_spaces import logged_range
from tiller.data.dataset import Dataset
from tiller.data.io.buffers import Allocator, chunk_slices
from tiller.data.spec_matching import conform_to_specs


def concatenate(parts: Sequence[Dataset], source: str, allocator: Allocator) -> Dataset:
    """The episodes of all `parts`, in order. Named columns are matched by name."""
    first = parts[0]
    for other in parts[1:]:
        _require_alike(first, other)
    action, owner = _common_action(parts)
    specs = dataclasses.replace(first.specs, action=action)
    parts = [conform_to_specs(each, specs, first.source) for each in parts]

    def join(*arrays: Array) -> Array:
        return allocator.join(array[span] for array in arrays for span in chunk_slices(array))

    observations, notes = map_tree(join, *(each.observations for each in parts)), list(_notes(parts))
    rewards, has_rewards = join(*(each.rewards for each in parts)), all(each.has_rewards for each in parts)
    if not has_rewards and any(each.has_rewards for each in parts):
        rewards, without = np.zeros_like(rewards), (each.source for each in parts if not each.has_rewards)
        notes.append(f"There is no reward in {listed(without)}, so the rewards of the other logs are not used.")
    names = ("actions", "action_masks", "lengths", "terminated", "has_final_observation")
    arrays = {name: map_tree(join, *(getattr(each, name) for each in parts)) for name in names}
    return Dataset(
        observations=observations,
        rewards=rewards,
        has_rewards=has_rewards,
        **arrays,
        specs=dataclasses.replace(
            parts[0].specs, observation=map_tree(_holding, parts[0].specs.observation, observations)
        ),
        source=source,
        locate=_Located(np.cumsum([0, *(each.steps for each in parts)]), [(p.source, p.locate) for p in parts]),
        action_owner=owner,
        parts=first.parts if all(each.parts == first.parts for each in parts) else {},
        notes=tuple(notes),
    )


def _require_alike(first: Dataset, other: Dataset) -> None:
    both = f"{first.source} and {other.source} cannot be joined"
    if (first.action_masks is None) != (other.action_masks is None):
        raise TillerError(f"{both}: only one has action masks.")
    for part in ("observation", "action"):
        ours, theirs = (getattr(getattr(each.specs, part), "names", ()) for each in (first, other))
        if ours and theirs and sorted(map(str.lower, ours)) != sorted(map(str.lower, theirs)):
            raise TillerError(f"{both}: their {part}s are {listed(ours)} in one, and {listed(theirs)} in the other.")


def _common_action(parts: Sequence[Dataset]) -> tuple[Spec, str | None]:
    """The action space, and who declared it. Declared choices win over guesses, and any others are united."""
    specs, declared = [each.specs.action for each in parts], [each for each in parts if each.action_owner]
    if choices := [each for each in declared if not isinstance(each.specs.action, Box)]:
        if other := next((each for each in declared if each.specs.action != choices[0].specs.action), None):
            raise TillerError(
                f"{choices[0].source} and {other.source} cannot be joined: their actions are"
                f" {choices[0].specs.action} in one, and {other.specs.action} in the other."
            )
        return choices[0].specs.action, choices[0].action_owner
    if discrete := [each for each in specs if isinstance(each, Discrete)]:
        values = {value for each in discrete for value in each.labels or range(each.start, each.start + each.n)}
        if any(isinstance(value, str) for value in values):
            words = tuple(sorted(value for value in values if isinstance(value, str)))
            return Discrete(len(words), labels=words), None
        numbers = np.unique(np.array(list(values)))
        if len(discrete) == len(specs) and any(each.labels for each in discrete):
            return Discrete(len(numbers), labels=tuple(numbers.tolist())), None
        if len(discrete) == len(specs):
            return Discrete(int(numbers[-1] - numbers[0]) + 1, int(numbers[0])), None
        specs = [*(each for each in specs if isinstance(each, Box)), logged_range(numbers.astype(np.float64))]
    model = specs[0]
    assert isinstance(model, Box)
    # A box of another size is refused when its log is put under the result.
    boxes = [each for each in specs if isinstance(each, Box) and each.low.size == model.low.size]
    low, high = np.array([_bounds(each, model) for each in boxes]).swapaxes(0, 1).reshape(2, -1, *model.shape)
    united = Box(model.shape, low.min(0), high.max(0), model.dtype, model.names)
    return united, next((each.action_owner for each in declared if each.specs.action == united), None)


def _bounds(box: Box, model: Box) -> Array:
    """The low and the high bounds, in the order of the names of `model`."""
    names, bounds = list(map(str.lower, box.names)), np.array([box.low.ravel(), box.high.ravel()])
    return bounds[:, [names.index(name.lower()) for name in model.names]] if names and model.names else bounds


def _holding(leaf: Leaf, values: Array) -> Leaf:
    """The first log's spec of a reading, unless the others' values need a wider type."""
    if isinstance(leaf, Box) and not np.can_cast(values.dtype, leaf.dtype):
        return Box(leaf.shape, dtype=values.dtype, names=leaf.names)
    return leaf


def _notes(parts: Sequence[Dataset]) -> Iterator[str]:
    sources = defaultdict[str, list[str]](list)
    for each in parts:
        for note in each.notes:
            sources[note].append(each.source)
    for note, found_in in sources.items():
        yield note if len(found_in) == len(parts) else f"In {listed(found_in, 3)}: {note}"


@dataclasses.dataclass(frozen=True)
class _Located:
    starts: Array
    parts: list[tuple[str, Callable[[int], str]]]

    def __call__(self, step: int) -> str:
        at = int(np.searchsorted(self.starts, step, side="right")) - 1
        source, locate = self.parts[at]
        return f"{locate(step - int(self.starts[at]))} of {source}"
