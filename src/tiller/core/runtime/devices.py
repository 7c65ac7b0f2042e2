"""The device and the threads that a run uses."""

import contextlib
from collections.abc import Iterator

import torch

from tiller.core import Box, Specs, TillerError, spec_leaves


def resolve_device(name: str) -> torch.device:
    """A GPU with no number is the current one, which under torchrun is this rank's."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise TillerError(f"'{name}' is not a device. Use auto, cpu, cuda, cuda:N or mps.") from None
    present = accelerator and accelerator.type == device.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise TillerError(f"This machine has no device '{name}'. Use --device cpu.")
    return device


def device_for(specs: Specs, device: torch.device, *, is_auto: bool) -> torch.device:
    """`device`, if it can compute with `specs`. One that the user did not name gives way to the CPU."""
    leaves = [*spec_leaves(specs.observation).values(), *spec_leaves(specs.action).values()]
    if device.type == "mps" and any(isinstance(leaf, Box) and leaf.dtype in ("float64", "int64") for leaf in leaves):
        if is_auto:
            return torch.device("cpu")
        raise TillerError("These observations or actions are scaled in float64, which mps lacks. Use --device cpu.")
    return device


@contextlib.contextmanager
def repeatable_convolutions() -> Iterator[None]:
    """Hold cuDNN to algorithms that give the same bits each time, and that it does not choose by timing."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


@contextlib.contextmanager
def use_threads(threads: int) -> Iterator[None]:
    """Hold torch to this many threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
