"""A run folder: its config, metrics and checkpoints."""

import json
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeAlias, cast

from torch import nn

from tiller.core import AgentConfig, EncoderFactory, Policy, TillerError
from tiller.training.blueprint import rebuild
from tiller.training.checkpoints import list_checkpoints, read_json, read_tensors, write_json

_log = logging.getLogger("tiller")
RunSource: TypeAlias = str | os.PathLike[str]


class Run:
    """A folder that `train` wrote. It serves wherever a path does."""

    def __init__(self, path: RunSource) -> None:
        self.path = Path(path)
        if not (self.path / "config.json").is_file():
            raise TillerError(f"There is no run at {self.path}: it has no config.json.")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def config(self) -> dict[str, Any]:
        """Every setting of the run, with the defaults filled in."""
        return read_json(self.path / "config.json", "agent", "settings", "env", "env_options")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows logged so far."""
        with (self.path / "metrics.jsonl").open() as file:
            return [json.loads(line) for line in file if line.endswith("\n")]

    @property
    def checkpoints(self) -> list[Path]:
        """The folders of the checkpoints kept, oldest first."""
        return list_checkpoints(self.path / "checkpoints")

    @classmethod
    def _create(cls, path: Path, config: Mapping[str, Any]) -> Self:
        try:
            path.mkdir(parents=True, exist_ok=True)
            (path / "metrics.jsonl").touch(exist_ok=False)  # Of two runs that start together, one fails here.
            write_json(path / "config.json", config)
        except OSError as error:
            raise TillerError(f"Cannot start a run in {path}: {error}") from None
        return cls(path)


def require_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise TillerError(f"{path} is already in use, and nothing is overwritten. Choose another --out.")


def last_checkpoint(run: RunSource) -> tuple[Path, dict[str, Any]]:
    """A run's newest checkpoint, and its manifest."""
    run = Run(run)
    if not run.checkpoints:
        raise TillerError(f"{run.path} has no checkpoint: its training stopped before the first one.")
    manifest = read_json(
        run.checkpoints[-1] / "manifest.json", "step", "finished", "agent", "settings", "own_encoder", "specs"
    )
    if not manifest["finished"]:
        _log.warning(f"{run.path} has not finished training. Using its checkpoint at step {manifest['step']:,}.")
    return run.checkpoints[-1], manifest


def load_policy(
    run: RunSource, *, agent: type[AgentConfig] | None = None, encoder: EncoderFactory | None = None
) -> Policy:
    """The policy of a run's newest checkpoint: an `nn.Module` on the CPU, in eval mode, computing in float32.

    Nothing in the folder is executed or imported, so a run of your own `agent` or `encoder` needs it passed again.
    """
    checkpoint, manifest = last_checkpoint(run)
    policy = cast(nn.Module, rebuild(manifest, agent, encoder).policy)
    try:
        policy.load_state_dict(read_tensors(checkpoint, "policy"))
    except RuntimeError as error:
        raise TillerError(f"The tensors in {checkpoint} do not fit the policy: {error}") from None
    return cast(Policy, policy.eval())
