"""`train`: settle a new run's settings, and check that they make sense together."""

import datetime
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from tiller import nn
from tiller.core import AgentConfig, EncoderFactory, TillerError, world_size
from tiller.core.config import fill_defaults
from tiller.data import Columns
from tiller.data.loading import DataSource
from tiller.envs import EnvOptions
from tiller.envs.making import EnvSource
from tiller.tasks import TaskSource
from tiller.training.blueprint import agent_name, read_config
from tiller.training.defaults import default_settings, with_file
from tiller.training.job import Job
from tiller.training.options import (
    OPTION_NAMES,
    ConfigFile,
    Options,
    recorded_options,
    require_sense,
    takes_config_file,
)
from tiller.training.parallel import joined, restarted
from tiller.training.record import inherited_columns, inherited_task
from tiller.training.recorder import Callback
from tiller.training.resuming import resume
from tiller.training.run import Run, RunSource, require_unused


@takes_config_file
def train(
    agent: AgentConfig,
    *,
    data: DataSource | None = None,
    task: TaskSource | None = None,
    env: EnvSource | None = None,
    updates: int | None = None,
    env_steps: int | None = None,
    seed: int | None = 0,
    out: RunSource | None = None,
    config: str | os.PathLike[str] | None = None,
    init: RunSource | None = None,
    preset: str | None = None,
    columns: Columns | None = None,
    env_options: EnvOptions | None = None,
    env_processes: bool = False,
    collectors: int | None = None,
    address: str | None = None,
    encoder: EncoderFactory | None = None,
    checkpoint_every: int | None = None,
    keep_checkpoints: int = 3,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    held_out: float | None = None,
    patience: int | None = None,
    stop_return: float | None = None,
    video: Literal["mp4", "gif"] | None = None,
    trackers: Sequence[Literal["tensorboard", "wandb", "mlflow"]] = (),
    snapshot: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    device: str = "cpu",
    precision: nn.Precision = "auto",
    compile: bool = False,
    threads: int | None = None,
    progress: bool = True,
) -> Run:
    """Train `agent` for exactly `updates` updates on `data`, then for exactly `env_steps` steps in `env`.

    Either budget may be left out, and an offline agent has a default for `updates`. A `task`, or the path of one, says
    how to read a plant's own export. Without `env_steps`, `env` only supplies the spaces and is evaluated in, which by
    default happens five times a phase (never, with `eval_episodes=0`). A checkpoint is saved ten times a phase.

    What is not given comes from the TOML file `config`, then from `preset`, the run `init` that training starts from,
    or online the preset for the environment's family, unless `preset` is "none". `encoder` replaces the default
    encoder of every network. Each of `callbacks` is shown an `Event` for each row of metrics, and may return True to
    stop. The other keywords are the flags of `tiller train`.

    All input is checked before the folder `out` is made, and the caller's random generators and thread count are left
    as they were. Ctrl-C and SIGTERM save a checkpoint, from which `resume` carries on, before they take effect.
    """
    given: dict[str, Any] = {name: value for name, value in locals().items() if name in OPTION_NAMES}
    if isinstance(agent, type) or not hasattr(agent, "build"):
        raise TillerError(f"train needs an agent's config, such as tiller.agents.IQLConfig(), but got {agent!r}.")
    if init is not None and env is not None and env_options in (None, EnvOptions()):
        env_options = EnvOptions(**Run(init).config["env_options"])
    earlier = Run(init).config if init else {}
    task = inherited_task(earlier, data, task)
    chosen, defaults = default_settings(type(agent), preset, env if env_steps else None, init, has_task=bool(task))
    given |= {
        "data": None,  # Known once the logs are read.
        "env": env if isinstance(env, str) else None,
        "init": init and str(Path(init).absolute()),
        "preset": chosen or preset,
        "columns": inherited_columns(earlier, data, columns),
        "task": task and task.to_dict(),
        "env_options": env_options or EnvOptions(),
    }
    options = Options(**given)
    require_sense(options, type(agent), has_data=data is not None, has_env=env is not None)
    path = Path(out or _new_folder(agent_name(type(agent))))
    settings = fill_defaults(agent, with_file(type(agent), defaults, None if config is None else ConfigFile(config)))
    inputs: dict[str, Any] = {"data": data, "env": env, "encoder": encoder, "callbacks": callbacks}
    inputs |= {"progress": progress, "address": address}
    with joined(device):
        if out is None and world_size() > 1:
            raise TillerError(
                "Several ranks need --out: a folder that every host shares, where a restart finds the run."
            )
        if restarted() and _began_alike(path, settings, options, encoder):
            return resume(path, agent=type(agent), **inputs)
        require_unused(path)
        return Job(config=settings, options=options, path=path, **inputs).start(defaults)


def _began_alike(path: Path, settings: AgentConfig, options: Options, encoder: EncoderFactory | None) -> bool:
    """Whether `path` holds this very command's run. A refused --out is a failure too, and torchrun restarts it."""
    try:
        record = Run(path).config
        earlier = Options(**recorded_options(record))
        filled_in = {name for name in ("seed", "threads", "held_out", "updates") if getattr(options, name) is None}
        compared = (
            set(OPTION_NAMES) - filled_in - {"data", "columns", "task"}
        )  # The logs are known by their fingerprint.
        same = all(getattr(earlier, name) == getattr(options, name) for name in compared)
        return same and read_config(record, type(settings), encoder) == settings
    except TillerError:
        return False


def _new_folder(name: str) -> Path:
    stem = f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"
    taken = len(list(Path("runs").glob(f"{stem}*")))
    return Path("runs", f"{stem}-{taken + 1}" if taken else stem)
