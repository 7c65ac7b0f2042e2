"""Watches a call as it runs in torch, and writes down its operators."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tiller.core.runtime.recording import recorder
from tiller.engine.recording import Call, Recording, View, flattened, substitute

aten = torch.ops.aten
_READS_VALUES = "It reads a tensor's value into Python, as .item(), .numpy() and an `if` on a tensor do."
_EXITS = frozenset({"numpy", "tolist", "__array__", "__dlpack__", "data_ptr"})
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor"})


class _Traits(NamedTuple):
    names: tuple[str, ...]
    written: tuple[str, ...]
    is_ignored: bool
    is_random: bool
    reads_values: bool
    shape_varies: bool


class Recorder:
    """The call runs for real. `overwritten` keeps what it changed, so that it can be undone.

    `rates` are tensors that schedulers fill. That is done afresh after each replay, and so is not recorded.
    """

    def __init__(self, rates: Iterable[Tensor] = (), generators: Iterable[Any] = ()) -> None:
        self.recording = Recording()
        self.refusal: str | None = None
        """Why a replay would not do what the call does."""
        self.overwritten: dict[int, Tensor] = {}
        self.generator_states: list[Tensor] = []
        self._buffers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._rates, self._rates_set = {rate.data_ptr() for rate in rates}, set[int]()
        self._first_states = {each._cdata: each.get_state() for each in generators}
        self._assertions: set[int] = set()
        self._paused = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        token = recorder.set(self)
        try:
            with _Functions(self), _Operators(self):
                yield
        finally:
            recorder.reset(token)

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def view_of(self, tensor: Tensor, *, is_new: bool = False) -> View:
        storage, recording = tensor.untyped_storage(), self.recording
        if (buffer := self._buffers.get(storage)) is None:
            buffer = self._buffers[storage] = len(recording.sizes)
            recording.sizes.append(storage.nbytes())
            if not is_new:
                recording.external[buffer] = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        elif is_new:  # An operator may resize what it is given to write to.
            recording.sizes[buffer] = max(recording.sizes[buffer], storage.nbytes())
        if self._rates_set and storage.data_ptr() in self._rates_set:
            self.refuse("It uses a learning rate after stepping its scheduler.")
        return View(buffer, tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def call_whole(self, function: Callable[..., Any], arguments: tuple[Any, ...], *, in_place: bool) -> Any:
        if self._paused:
            return function(*arguments)
        with self._pause():
            return self._run(function, arguments, {}, list(arguments[:1]) if in_place else [], has_effects=True)

    def call_operator(self, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        traits = _traits(operator)
        if self._paused or traits.is_ignored:
            return operator(*arguments, **keywords)
        with self._pause():
            if operator is aten.fill_.Scalar and arguments[0].data_ptr() in self._rates:
                self._rates_set.add(arguments[0].data_ptr())
                return operator(*arguments)
            if operator is aten.lift_fresh.default and arguments[0].untyped_storage().resizable():
                # From `torch.tensor`. The call may write to it, and each replay must start from the same values.
                self.recording.constants.add(self.view_of(arguments[0]).buffer)
                operator = aten.clone.default
            if operator is aten._local_scalar_dense.default and self._is_passed_assertion(arguments[0]):
                self._run(_require_valid, arguments, {}, [], has_effects=True)
                return True
            if traits.reads_values:
                self.refuse(_READS_VALUES)
            elif traits.shape_varies and (operator is not aten.index.Tensor or _has_mask(arguments[1])):
                self.refuse("It makes a tensor whose shape depends on values, as indexing by a mask does.")
            elif torch.is_inference_mode_enabled():
                self.refuse("It uses inference mode, in which reads of values cannot be seen. Use torch.no_grad.")
            elif operator.namespace == "c10d":
                self.refuse("It calls torch.distributed itself.")
            named = dict(zip(traits.names, arguments, strict=False)) | keywords
            self._note_generator(named.get("generator"))
            written = [named.get(name) for name in traits.written]
            result = self._run(operator, arguments, keywords, written, has_effects=traits.is_random)
            if operator is aten._is_all_true.default:
                self._assertions.add(self.view_of(result).buffer)
            return result

    def _run(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
        written: list[Any],
        *,
        has_effects: bool,
    ) -> Any:
        reads: list[View] = []

        def read(tensor: Tensor) -> View:
            if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor():
                raise NotImplementedError("It uses a tensor that is not a plain array, such as a sparse one.")
            reads.append(self.view_of(tensor))
            return reads[-1]

        given = substitute(arguments, Tensor, read)
        named = {name: substitute(value, Tensor, read) for name, value in keywords.items()}
        writes = [self.view_of(each) for each in flattened(written) if each is not None]
        for buffer in (view.buffer for view in writes):
            if buffer in self.recording.external and buffer not in self.overwritten:
                self.overwritten[buffer] = self.recording.external[buffer].clone()
        known = len(self.recording.sizes)
        result = function(*arguments, **keywords)
        results = [self.view_of(each, is_new=True) if isinstance(each, Tensor) else None for each in flattened(result)]
        writes += [view for view in results if view and view.buffer >= known]
        has_effects |= result is None and not writes  # It can only be a check.
        if writes or has_effects:
            self.recording.calls.append(Call(function, given, named, results, reads, writes, has_effects))
        return result

    def _is_passed_assertion(self, flag: Tensor) -> bool:
        """Torch's distributions read a flag only to raise if it is false, which a replay can do too."""
        return self.view_of(flag).buffer in self._assertions and bool(flag)

    def _note_generator(self, generator: Any) -> None:
        known: list[Any] = self.recording.generators
        if generator is not None and all(generator._cdata != each._cdata for each in known):
            self.recording.generators.append(generator)
            self.generator_states.append(state := generator.get_state())
            if not self._first_states.get(generator._cdata, state).equal(state):
                self.refuse("It seeds a generator.")

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        """The recorder's own use of tensors is not part of the call."""
        self._paused = True
        try:
            with torch._C.DisableTorchFunction():
                yield
        finally:
            self._paused = False


class _Operators(TorchDispatchMode):
    def __init__(self, owner: Recorder) -> None:
        super().__init__()
        self._owner = owner

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._owner.call_operator(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Some ways out of torch pass through no operator."""

    def __init__(self, owner: Recorder) -> None:
        super().__init__()
        self._owner = owner

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if func.__name__ in _EXITS or (func.__name__ in _CONSTRUCTORS and any(map(_lists_tensors, args))):
            self._owner.refuse(_READS_VALUES)
        elif func is torch.nn.functional.one_hot:
            return _one_hot(*args, **kwargs or {})
        return func(*args, **kwargs or {})


@functools.cache
def _traits(operator: Any) -> _Traits:
    tags, schema = operator.tags, operator._schema
    written = tuple(each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write)
    if operator is aten.native_batch_norm.default or operator is aten.cudnn_batch_norm.default:
        written = ("running_mean", "running_var")  # Their schemas do not say so.
    only_reshapes = operator.is_view or torch.Tag.inplace_view in tags
    return _Traits(
        names=tuple(each.name for each in schema.arguments),
        written=written,
        is_ignored=(only_reshapes and operator is not aten.lift_fresh.default) or operator.namespace == "profiler",
        is_random=torch.Tag.nondeterministic_seeded in tags,
        reads_values=torch.Tag.data_dependent_output in tags,
        shape_varies=torch.Tag.dynamic_output_shape in tags,
    )


def _lists_tensors(value: object) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(leaf, Tensor) for leaf in flattened(value))


def _has_mask(indices: Iterable[Tensor | None]) -> bool:
    return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in indices)


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the indices into Python to check them."""
    classes = int(tensor.max()) + 1 if num_classes < 0 else num_classes
    return tensor.new_zeros(*tensor.shape, classes).scatter_(-1, tensor[..., None], 1)


def _require_valid(is_valid: Tensor) -> None:
    if not is_valid:
        raise ValueError("A distribution was given a parameter or a value outside its range, such as NaN.")
