"""Where a run came from: the command, the code and the machine."""

import datetime
import functools
import importlib.metadata
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tiller.core.atomic import write_atomic
from tiller.runs.serialization import read_json, write_json

_log = logging.getLogger("tiller")
_PACKAGES = ("tiller-rl", "torch", "numpy", "gymnasium", "mujoco", "dm_control", "pettingzoo", "mpe2")
_LARGEST_DIFF = 10_000_000


def add_provenance(folder: Path, step: int, record: Mapping[str, Any], machine: Mapping[str, Any]) -> None:
    """Describe this start of the run in `folder`, and warn if it may compute otherwise than the one before."""
    path = folder / "provenance.json"
    starts = read_json(path, "starts")["starts"] if path.exists() else []
    entry = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": sys.orig_argv,
        "directory": str(Path.cwd()),
        "seed": record["seed"],
        "data": record["data"],
        "fingerprint": record["fingerprint"],
        "versions": _versions(),
        "hardware": {**_hardware(machine["device"]), **machine},
        "container": _in_container(),
        "git": _describe_git(folder / ("git.diff" if not starts else f"git-{len(starts) + 1}.diff")),
    }
    if step and starts:
        before, now = (each["versions"] | each["hardware"] for each in (starts[-1], entry))
        names = ("processor", "accelerator", "kernel", "engine", "threads", "ranks", *now.keys() & _PACKAGES)
        before.setdefault("engine", "torch")
        if changed := [
            f"{name} from {before.get(name)} to {now[name]}" for name in names if before.get(name) != now[name]
        ]:
            _log.warning(f"This will not match an uninterrupted run bit for bit. Changed: {'; '.join(changed)}.")
    write_json(path, {"starts": [*starts, entry]})


@functools.cache
def _versions() -> dict[str, str]:
    found = [each for name in _PACKAGES for each in importlib.metadata.distributions(name=name)]
    return {"python": platform.python_version()} | {each.name.lower(): each.version for each in reversed(found)}


def _hardware(device: str) -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "cores": os.cpu_count(),
        "accelerator": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
    }


def _in_container() -> bool:
    marked = any(Path(path).exists() for path in ("/.dockerenv", "/run/.containerenv", "/.singularity.d"))
    return marked or any(name in os.environ for name in ("container", "KUBERNETES_SERVICE_HOST"))


def _describe_git(diff_path: Path) -> dict[str, Any] | None:
    """The commit of the working directory's repository, if there is one. Changes to tracked files go to a diff."""
    if (commit := _git("rev-parse", "HEAD")) is None:
        return None
    diff = _git("diff", "--no-ext-diff", "--no-textconv", "--no-color", "HEAD", "--")
    kept = diff is not None and 0 < len(diff) <= _LARGEST_DIFF
    if diff and kept:
        write_atomic(diff_path, diff)
    return {"commit": commit.decode().strip(), "dirty": diff != b"", "diff": diff_path.name if kept else None}


def _git(*arguments: str) -> bytes | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
