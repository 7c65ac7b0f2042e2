"""A recording: the operators that one call ran, and the memory that each read and wrote."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class View(NamedTuple):
    """Where a tensor's elements lie in a numbered buffer. Operators that only make views leave no other trace."""

    buffer: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def on(self, storage: torch.UntypedStorage, start: int = 0) -> Tensor:
        """The tensor itself, if the buffer begins `start` bytes into `storage`."""
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, start // self.dtype.itemsize + self.offset, self.shape, self.strides)


class Call(NamedTuple):
    function: Callable[..., Any]
    """One of torch's operators, or an opaque Python function."""
    arguments: list[Any]
    keywords: dict[str, Any]
    results: list[Any]
    """A view for each tensor that it gave, and None for anything else."""
    reads: list[View]
    writes: list[View]
    """The arguments that it changes, and the results that are new."""
    has_effects: bool
    """Whether it must run even if no result is used, as a random draw must."""

    def bind(self, tensor_of: Callable[[View], Tensor]) -> tuple[list[Any], dict[str, Any]]:
        keywords = {name: substitute(value, View, tensor_of) for name, value in self.keywords.items()}
        return substitute(self.arguments, View, tensor_of), keywords


@dataclass
class Recording:
    calls: list[Call] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """Of each buffer, in bytes."""
    external: dict[int, Tensor] = field(default_factory=dict)
    """The buffers that were there before the call, such as inputs and weights, each as one flat tensor."""
    constants: set[int] = field(default_factory=set)
    """The external buffers that the call made itself, from Python's numbers."""
    outputs: list[View] = field(default_factory=list)
    generators: list[torch.Generator] = field(default_factory=list)

    def does_the_same_as(self, other: "Recording") -> bool:
        if (self.outputs, self.constants, list(self.external)) != (
            other.outputs,
            other.constants,
            list(other.external),
        ):
            return False
        for buffer, ours in self.external.items():
            theirs = other.external[buffer]
            if buffer in self.constants:
                if not torch.equal(ours.view(torch.uint8), theirs.view(torch.uint8)):
                    return False
            elif ours.data_ptr() != theirs.data_ptr():
                return False
        # An argument that is NaN does not equal itself.
        return self.calls == other.calls or repr(self.calls) == repr(other.calls)


class Program(Protocol):
    """A recording in a form that runs fast, on the recording's own external buffers."""

    outputs: list[Tensor]

    def run(self) -> None: ...


def substitute(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """`value`, or lists of it, with each instance of `kind` replaced."""
    if type(value) is list or type(value) is tuple:
        return [substitute(item, kind, replace) for item in value]
    return replace(value) if issubclass(type(value), kind) else value


def flattened(value: Any) -> list[Any]:
    if isinstance(value, list | tuple) and not isinstance(value, View):
        return [leaf for item in value for leaf in flattened(item)]
    return [value]
