"""Refuses what memory cannot hold, with the settings to lower."""

import contextlib
import os
import re
from collections.abc import Iterator

import torch
from torch import nn

from tiller.core.errors import TillerError

_ADVICE = "Make the agent's networks or batches smaller: `tiller train AGENT --help` lists their settings."
_COPIES = 4  # Each weight has a gradient and Adam's two moments.
_FAILED_ALLOCATION = re.compile(
    r"can't allocate memory|not enough memory|out of memory|size calculation overflowed|Overflow when unpacking long"
)


@contextlib.contextmanager
def weights_within_memory(device: torch.device) -> Iterator[None]:
    """Stop building networks once they are too large to train. The system would grant the memory, then kill us."""
    limit, seen, total = _memory_of(device), set[int](), 0

    def count(module: nn.Module, name: str, weight: nn.Parameter) -> None:
        nonlocal total
        if not nn.parameter.is_lazy(weight) and id(weight) not in seen:
            seen.add(id(weight))
            total += _COPIES * weight.nbytes
        if limit and total > limit:
            raise TillerError(
                f"Training these networks needs {total / 1e9:,.1f} GB or more, and the {device.type} has"
                f" {limit / 1e9:,.1f} GB. {_ADVICE}"
            )

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


@contextlib.contextmanager
def explaining_lack_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, TypeError) as error:
        is_lack = isinstance(error, MemoryError) or _FAILED_ALLOCATION.search(str(error))
        if not is_lack or hasattr(error, "__notes__"):  # With a note, it is an environment's own.
            raise
        raise TillerError(f"There is not enough memory for this run. {_ADVICE}") from error


def _memory_of(device: torch.device) -> int | None:
    """None for a GPU, or on Windows, where an allocation that cannot be met fails at once."""
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return None
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
