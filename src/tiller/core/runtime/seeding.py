"""Seed, capture and restore the global random generators of Python, NumPy and torch."""

import math
import os
import random
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tiller.core.errors import TillerError

_SEEDS = 2**32  # NumPy's limit, the narrowest of the three
_HOST_KEYS = ("python", "python_gauss", "numpy", "numpy_gauss", "torch")


def seed_everything(seed: int | None = None) -> int:
    """Seed Python, NumPy and torch on every device, and return the seed. `None` draws one from the system."""
    if seed is None:
        seed = secrets.randbelow(_SEEDS)
    if not isinstance(seed, int | np.integer) or not 0 <= seed < _SEEDS:
        raise TillerError(f"The seed must be an integer from 0 to {_SEEDS - 1}, got {seed!r}.")
    seed = int(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    return seed


def use_deterministic_kernels(enabled: bool = True) -> None:
    """Make torch pick kernels that repeat bit for bit, or raise where it has none. Call it before any CUDA work."""
    if enabled:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False  # timing could pick another kernel on each run
    torch.use_deterministic_algorithms(enabled)


def rng_state() -> dict[str, Tensor]:
    """The state of every global generator as CPU tensors that safetensors can hold, with each accelerator in use."""
    _, python_words, python_gauss = random.getstate()
    numpy: Any = np.random.get_state(legacy=False)
    # Both libraries draw normals in pairs and keep the spare one. NaN stands for no spare.
    state = {
        "python": torch.from_numpy(np.array(python_words, dtype=np.int64)),
        "python_gauss": torch.from_numpy(np.array(math.nan if python_gauss is None else python_gauss)),
        "numpy": torch.from_numpy(np.append(numpy["state"]["key"].astype(np.int64), numpy["state"]["pos"])),
        "numpy_gauss": torch.from_numpy(np.array(numpy["gauss"] if numpy["has_gauss"] else math.nan)),
        "torch": torch.get_rng_state(),
    }
    for key, (backend, device) in _accelerators().items():
        if getattr(backend, "is_initialized", lambda: True)():  # asking for the state would start an idle GPU
            state[key] = backend.get_rng_state(device)
    return state


def set_rng_state(state: Mapping[str, Tensor]) -> None:
    """Restore what `rng_state` captured. Accelerators that this machine lacks are passed over."""
    if missing := [key for key in _HOST_KEYS if key not in state]:
        raise TillerError(f"The random state lacks {', '.join(missing)}.")
    gauss = state["python_gauss"].item()
    random.setstate((random.Random.VERSION, tuple(state["python"].tolist()), None if math.isnan(gauss) else gauss))
    *words, position = state["numpy"].tolist()
    gauss = state["numpy_gauss"].item()
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), position, int(not math.isnan(gauss)), gauss))
    torch.set_rng_state(state["torch"].cpu().clone())
    for key, (backend, device) in _accelerators().items():
        if key in state:
            backend.set_rng_state(state[key].cpu().clone(), device)


@contextmanager
def preserve_rng() -> Iterator[None]:
    """Put every global generator back on leaving, so that evaluating, say, does not change the course of training."""
    state = rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def _accelerators() -> dict[str, tuple[Any, torch.device]]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return {}
    kind, backend = accelerator.type, torch.get_device_module(accelerator)
    return {f"{kind}.{index}": (backend, torch.device(kind, index)) for index in range(backend.device_count())}
