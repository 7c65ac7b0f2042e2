"""How the ranks that torchrun starts divide one run, and pool what they hold."""

import contextlib
import dataclasses
import logging
import os
import socket
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tiller.core import Sampling, TillerError, init_distributed, seed_everything
from tiller.core.batch_requests import traits_of
from tiller.core.distributed import collectives
from tiller.core.messages import listed
from tiller.core.runtime.devices import resolve_device
from tiller.core.trees import Array
from tiller.data import ReplaySampler

_log = logging.getLogger("tiller")


@contextlib.contextmanager
def process_group(device: str) -> Iterator[None]:
    """Join the other ranks, if there are any. Only the first of them gives warnings."""
    running = dist.is_available() and dist.is_initialized()
    if (dist.get_world_size() == 1) if running else (os.environ.get("WORLD_SIZE", "1") == "1"):
        yield
        return
    chosen, level = resolve_device(device), _log.level
    with collectives.exchanging():
        worker = init_distributed(chosen)
    _log.setLevel(logging.ERROR if worker.rank else level)
    try:
        with collectives.together():
            _require_own_gpu(worker.device)
            yield
    finally:
        _log.setLevel(level)


def _require_own_gpu(device: torch.device) -> None:
    """NCCL refuses two ranks on one GPU only at the first exchange, where it looks like a lost rank."""
    if dist.get_backend() == "gloo" or device.type != "cuda":
        return
    gpus = collectives.all_gather_object((socket.gethostname(), str(torch.cuda.get_device_properties(device).uuid)))
    if shared := next((gpu for gpu in gpus if gpus.count(gpu) > 1), None):
        raise TillerError(
            f"The ranks {listed(at for at, gpu in enumerate(gpus) if gpu == shared)} share one GPU on {shared[0]}, and"
            " each needs its own. Start no more ranks on a host than it has GPUs, and give --device cuda no number."
        )


def may_be_restart() -> bool:
    """Whether torchrun started this process. Its count of restarts leaves out those for a host that joins."""
    return "TORCHELASTIC_RESTART_COUNT" in os.environ


def shard_request(request: Sampling) -> Sampling:
    """This rank's part of the batches, environments and replay that an agent asks for."""
    size, traits = collectives.world_size(), traits_of(request)
    name = "envs" if traits.kind == "rollouts" else "batch_size"
    whole = getattr(request, name)
    if whole % size:
        raise TillerError(f"The {size} ranks share the agent's {name} evenly, so {whole} must be a multiple of {size}.")
    changes: dict[str, Any] = {name: whole // size}
    if replay := traits.replay:
        envs, capacity = -(-replay.envs // size), -(-replay.capacity // size)
        changes["replay"] = dataclasses.replace(replay, envs=envs, capacity=capacity)
    return dataclasses.replace(request, **changes)


def reseed_per_rank() -> None:
    """Give each rank random numbers of its own, from generators that were alike."""
    if collectives.world_size() > 1:
        seed_everything(int(torch.randint(2**32, (collectives.world_size(),))[collectives.rank()]))


def require_same_config(record: Mapping[str, Any]) -> None:
    first, *others = collectives.all_gather_object(record)
    local = ("data", "init", "device", "threads", "logged_return")
    if names := [name for name in first if name not in local and any(other[name] != first[name] for other in others)]:
        raise TillerError(f"Every rank needs the same settings and logs, but they differ in: {', '.join(names)}.")


def require_same_weights(weights: Mapping[str, Tensor]) -> None:
    if collectives.world_size() == 1:
        return
    ours = {
        name: zlib.crc32(each.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        for name, each in weights.items()
    }
    first, *others = collectives.all_gather_object(ours)
    if name := next((name for name in first if any(other[name] != first[name] for other in others)), None):
        raise TillerError(
            f"The ranks no longer agree on the policy's {name}. What an agent learns outside an optimiser must go"
            " through tiller.core.mean_over_ranks, and every host must have the same kind of processor."
        )


def pooled_rows(replay: ReplaySampler) -> Iterator[dict[str, Array]]:
    """The changed rows of every rank's replay, part by part, with the environments numbered across ranks."""
    first_env = collectives.rank() * len(replay.ring.heads)
    parts = (part | {"lane": part["lane"] + first_env} for part in replay.changed_rows())
    while found := [part for part in collectives.all_gather_object(next(parts, None)) if part is not None]:
        yield from found


def load_own_rows(replay: ReplaySampler, part: dict[str, Array]) -> None:
    """The inverse of `pooled_rows`, for one part."""
    owner, env_index = np.divmod(part["lane"], len(replay.ring.heads))
    if owner[0] == collectives.rank():
        replay.load_rows(part | {"lane": env_index})
