"""From one row per step to checked episodes. Every reader ends here."""

from collections.abc import Iterable, Mapping

import numpy as np
import numpy.typing as npt
import optree

from tiller.core.errors import TillerError
from tiller.core.specs import Box, Discrete, MultiDiscrete, Spec, Specs
from tiller.core.trees import Tree
from tiller.data.dataset import Array, Dataset, named_columns

_MOST_GUESSED_CHOICES = 64
_OVERRIDDEN = "An environment's space overrides this."


def from_steps(
    observations: Tree,
    actions: npt.ArrayLike,
    rewards: npt.ArrayLike,
    terminated: npt.ArrayLike | None = None,
    truncated: npt.ArrayLike | None = None,
    *,
    next_observations: Tree = None,
    action_masks: npt.ArrayLike | None = None,
    action_spec: Spec | None = None,
    source: str = "the data",
    source_rows: Array | None = None,
    warnings: Iterable[str] = (),
) -> Dataset:
    """Build a dataset from arrays with one row per step. `observations` may be a dict of arrays.

    Row i holds the observation before action i, then the reward and the flags that the action led to. Either flag ends
    an episode, and `terminated` wins where both are set. Without `action_spec` the kind of action is guessed from the
    values. `source` names the data in messages, where rows count from 0 unless `source_rows` numbers them.
    """
    notes = list(warnings)
    observations, next_observations = _as_arrays(observations), _as_arrays(next_observations)
    actions, rewards = _as_arrays(actions), _as_arrays(rewards)
    columns = named_columns("observations", observations) | {"actions": actions, "rewards": rewards}
    masks_observed = action_masks is None and isinstance(observations, Mapping) and "action_mask" in observations
    action_masks = observations["action_mask"] if masks_observed else action_masks
    optional = {"terminated": terminated, "truncated": truncated, "action_masks": action_masks}
    columns |= {name: _as_arrays(column) for name, column in optional.items() if column is not None}
    if next_observations is not None:
        columns |= named_columns("next_observations", next_observations)
    check_columns(columns, source)

    rewards = _per_step(rewards, "rewards", source)
    never = np.zeros(len(rewards))
    ended, cut = (as_flags(columns.get(name, never), name, source) for name in ("terminated", "truncated"))
    last = ended | cut
    if next_observations is not None:
        observations, next_observations = _alike(observations, next_observations, source)
        breaks = _breaks(observations, next_observations) & ~last
        if breaks.any():
            notes.append(
                f"At {breaks.sum():,} rows, first {_row_name(breaks.argmax(), source_rows)}, the next observation is"
                " not the following row's observation. Episodes are split there, as truncated."
            )
        last |= breaks
    if not last[-1]:
        notes.append("The last episode has no end flag. It is kept, as truncated.")
    ends = np.append(np.flatnonzero(last[:-1]), len(last) - 1)

    masks = columns.get("action_masks")
    if next_observations is not None:
        observations = optree.tree_map(
            lambda now, then: np.insert(now, ends + 1, then[ends], 0), observations, next_observations
        )
        masks = None if masks is None else np.insert(masks, ends + 1, True, 0)
        masks = observations["action_mask"] if masks_observed else masks
    elif unknown := int((~ended[ends]).sum()):
        notes.append(
            f"{unknown:,} truncated episodes lack their final observation. Their last steps serve cloning and"
            " returns-to-go, but not value learning."
        )
    if action_spec is None:
        action_spec = _guess_action_spec(actions, masks, notes)
    actions = conform(actions, action_spec, "actions", source, source_rows)
    require_masks_fit(masks, action_spec, source)
    if isinstance(action_spec, Discrete) and masks is not None:
        legal = columns["action_masks"][np.arange(len(actions)), actions - action_spec.start]
        if not legal.all():
            raise TillerError(f"{source}: the action at {_row_name(legal.argmin(), source_rows)} is masked as illegal.")
    return Dataset(
        observations=observations,
        actions=actions,
        rewards=rewards,
        action_masks=None if masks is None else masks.astype(bool),
        lengths=np.diff(ends, prepend=-1),
        terminated=ended[ends],
        has_final_observation=np.full(len(ends), next_observations is not None),
        specs=Specs(observation=_observation_spec(observations), action=action_spec),
        source=source,
        source_rows=source_rows,
        warnings=tuple(notes),
    )


def conform(values: Tree, spec: Spec, name: str, source: str, source_rows: Array | None = None) -> Tree:
    """`values` (N, ...) in the shape that `spec` gives each row, or an error that says how they differ from it."""
    if isinstance(spec, Mapping) or isinstance(values, Mapping):
        held, wanted = (sorted(tree) if isinstance(tree, Mapping) else "one array" for tree in (values, spec))
        if not isinstance(spec, Mapping) or held != wanted:
            raise TillerError(f"{source}: the {name} are {held}, but must be {wanted}.")
        return {key: conform(values[key], spec[key], f"{name}.{key}", source, source_rows) for key in sorted(spec)}
    shape = () if isinstance(spec, Discrete) else spec.shape
    if [size for size in values.shape[1:] if size != 1] != [size for size in shape if size != 1]:
        raise TillerError(f"{source}: the {name} have shape {values.shape[1:]}, but must be {spec}.")
    values = values.reshape(len(values), *shape)
    if not isinstance(spec, Box):
        start, size = np.array((spec.starts, spec.sizes) if isinstance(spec, MultiDiscrete) else (spec.start, spec.n))
        wrong = ((values < start) | (values >= start + size) | (values % 1 != 0)).reshape(len(values), -1).any(1)
        if wrong.any():
            held = f"{values[wrong.argmax()]} at {_row_name(wrong.argmax(), source_rows)}"
            raise TillerError(f"{source}: the {name} hold {held}, but must be {spec}.")
        return values.astype(np.int64, copy=False)
    if spec.is_image and values.dtype != np.uint8:
        raise TillerError(f"{source}: the {name} hold {values.dtype}, but must be images of bytes (uint8, 0 to 255).")
    return values


def require_masks_fit(masks: Array | None, spec: Spec, source: str) -> None:
    if masks is not None and (not isinstance(spec, Discrete) or masks.shape[1:] != (spec.n,)):
        raise TillerError(f"{source}: action masks of shape {masks.shape} do not fit actions that are {spec}.")


def action_guess(spec: Spec) -> str:
    """The warning that whole-number actions were given this spec."""
    return f"The actions are whole numbers, and are taken to be {spec}. {_OVERRIDDEN}"


def without_action_guess(warnings: Iterable[str]) -> tuple[str, ...]:
    return tuple(warning for warning in warnings if not warning.endswith(_OVERRIDDEN))


def as_flags(values: Array, name: str, source: str) -> Array:
    """A column of zeros and ones as booleans, (N,)."""
    values = _per_step(values, name, source)
    if (wrong := (values != 0) & (values != 1)).any():
        raise TillerError(f"{source}: {name} holds {values[wrong.argmax()]} at row {wrong.argmax()}; a flag is 0 or 1.")
    return values.astype(bool)


def _row_name(row: np.intp, source_rows: Array | None) -> str:
    return f"row {row}" if source_rows is None else f"data row {source_rows[row]}"


def _as_arrays(tree: Tree) -> Tree:
    if isinstance(tree, Mapping):
        return {key: _as_arrays(tree[key]) for key in sorted(tree)}
    return None if tree is None else np.ascontiguousarray(tree)


def _per_step(values: Array, name: str, source: str) -> Array:
    if values.size != len(values):
        raise TillerError(f"{source}: {name} must hold one number a step, but has shape {values.shape}.")
    return values.reshape(-1)


def check_columns(columns: Mapping[str, Array], source: str) -> None:
    """Require finite numbers in every column, and as many rows as "actions" has."""
    steps = len(columns["actions"])
    for name, values in columns.items():
        if len(values) != steps:
            raise TillerError(f"{source}: {name} has {len(values):,} rows, but actions has {steps:,}.")
        if not values.size:
            raise TillerError(f"{source}: {name} is empty.")
        if values.dtype.kind not in "biuf":
            raise TillerError(f"{source}: {name} must hold numbers, not {values.dtype}.")
        if values.dtype.kind == "f" and not (finite := np.isfinite(values)).all():
            row, *element = np.unravel_index(finite.argmin(), values.shape)
            column = name + "".join(f"[{index}]" for index in element)
            raise TillerError(
                f"{source}: {column} is {values[(row, *element)]} at row {row}. Mend or remove that step."
            )


def _alike(observations: Tree, next_observations: Tree, source: str) -> tuple[Tree, Tree]:
    """Both in one dtype, so that rounding is not taken for a break, and no final observation loses its fraction."""
    now, then = named_columns("", observations), named_columns("", next_observations)
    if [(path, leaf.shape) for path, leaf in now.items()] != [(path, leaf.shape) for path, leaf in then.items()]:
        raise TillerError(f"{source}: next_observations must have the keys and shapes of observations.")

    def cast(one: Array, other: Array) -> Array:
        floats = [dtype for dtype in (one.dtype, other.dtype) if dtype.kind == "f"]
        return one.astype(min(floats) if floats else np.result_type(one, other), copy=False)

    pair = (observations, next_observations)
    return optree.tree_map(cast, *pair), optree.tree_map(cast, *pair[::-1])


def _breaks(observations: Tree, next_observations: Tree) -> Array:
    now, then = named_columns("", observations), named_columns("", next_observations)
    differs = [(now[path][1:] != then[path][:-1]).any(axis=tuple(range(1, now[path].ndim))) for path in now]
    return np.append(np.any(differs, axis=0), False)


def _observation_spec(observations: Tree) -> Spec:
    if isinstance(observations, Mapping):
        return {key: _observation_spec(part) for key, part in observations.items()}
    return Box(observations.shape[1:], dtype=observations.dtype)


def _guess_action_spec(actions: Array, masks: Array | None, notes: list[str]) -> Spec:
    if masks is not None:
        return Discrete(masks.shape[-1])
    spec: Spec = Box(actions.shape[1:] or (1,), *(np.atleast_1d(bound) for bound in (actions.min(0), actions.max(0))))
    if actions.dtype.kind != "f" and actions.size == len(actions):
        values = np.unique(actions).astype(np.int64)
        if len(values) == values[-1] - values[0] + 1 <= _MOST_GUESSED_CHOICES:
            spec = Discrete(len(values), int(values[0]))
        notes.append(action_guess(spec))
    return spec
