"""A run's options, and the TOML files that hold them beside the agent's settings."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, TypeVar

import pydantic
import tomli_w

from tiller.core import Count, TillerError, settings
from tiller.core.config import fill_defaults, overlay
from tiller.core.toml import read_toml
from tiller.data import Columns
from tiller.envs import EnvOptions
from tiller.nn import Precision

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_NONE = "None"  # TOML has no null, so a setting of the agent is cleared as it is on the command line.


@settings
class Options:
    """All that a run is told, apart from the agent's settings and from objects made in code."""

    data: str | None = None
    """The logs: a file, a folder or a pattern."""
    task: str | dict[str, Any] | None = None
    """A task file, which says how to read a plant's own export. A run records what the file held."""
    env: str | None = None
    """A Gymnasium id or a PettingZoo module, to learn in, or only for its spaces and evaluation."""
    updates: Count | None = None
    """How many updates to make from the logs. An offline agent has a default, which follows their size."""
    env_steps: Count | None = None
    """How many steps to take in the environment, after any updates from the logs."""
    init: str | None = None
    """Start from this run of the same agent. Its settings are the defaults."""
    seed: int | None = 0
    """Seeds the networks, the sampling and the environments. None draws one."""
    preset: str | None = None
    """Named settings, or none. Online, the default suits the environment's family."""
    checkpoint_every: Count | None = None
    """Updates or steps between checkpoints. By default a tenth of the budget."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints to keep. The best is kept as well."""
    eval_every: Count | None = None
    """Updates or steps between evaluations. By default a fifth of the budget."""
    eval_episodes: Annotated[int, pydantic.Field(ge=0)] = 10
    """Episodes in each evaluation during training; 0 for none."""
    held_out: Annotated[float, pydantic.Field(ge=0, le=0.5)] | None = None
    """The share of the logged episodes to measure on and not train on. By default 0.05 without an environment."""
    patience: Count | None = None
    """Stop after this many evaluations in a row without a new best."""
    stop_return: float | None = None
    """Stop once an evaluation reaches this mean return."""
    video: Literal["mp4", "gif"] | None = None
    """Record the first episode of each evaluation, in the run's videos folder."""
    trackers: tuple[Literal["tensorboard", "wandb", "mlflow"], ...] = ()
    """Where else to send the metrics and the config."""
    snapshot: tuple[str, ...] = ()
    """Packages or modules of your own, whose source the run keeps beside Tiller's."""
    device: str = "cpu"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """auto uses bf16 in wide hidden layers where the hardware has it."""
    threads: Count | None = None
    """CPU threads. By default 1 for small batches, and up to 8 for large ones."""
    env_processes: bool = False
    """Step each environment in a process of its own."""
    collectors: Count | None = None
    """Step the environments on this many Ray workers, each with a copy of the policy."""
    compile: bool = False
    """Run each update through torch.compile, which needs a compiler and takes a while to start."""
    env_options: EnvOptions = field(default_factory=EnvOptions)
    columns: Columns = field(default_factory=Columns)


OPTION_NAMES = tuple(each.name for each in dataclasses.fields(Options))


def recorded_options(record: Mapping[str, Any]) -> dict[str, Any]:
    """The options in a run's record. One that is newer than the run is left to its default."""
    return {name: record[name] for name in OPTION_NAMES if name in record}


def require_sense(options: Options, config_type: type, *, has_data: bool, has_env: bool) -> None:
    if options.task and options.env_steps:
        raise TillerError("A run with a task learns from logs only. Leave out --env-steps.")
    if not options.updates and not options.env_steps and not (has_data and hasattr(config_type, "default_updates")):
        raise TillerError(
            "Training needs a budget: --updates N with --data PATH, --env-steps N with --env ID, or both."
        )
    from_evaluation = ("patience", "stop_return", "video")
    for names, present, needed in (
        (("updates", "columns", "held_out", "task"), has_data, "logs (--data PATH)"),
        (("env_steps", "env_options", "collectors", *from_evaluation), has_env, "an environment (--env ID)"),
        (from_evaluation, options.eval_episodes, "evaluations (--eval-episodes above 0)"),
    ):
        for name in names:
            if not present and getattr(options, name) != getattr(Options(), name):
                raise TillerError(f"--{name.replace('_', '-')} needs {needed}.")


class ConfigFile:
    """A TOML file of options, with the agent's settings under [agent]. A run's folder stands for the one it saved."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if self.path.is_dir() or self.path.name == "config.json":
            self.path = (self.path if self.path.is_dir() else self.path.parent) / "config.toml"
        values = read_toml(self.path)
        self.agent = values.pop("agent", {})
        if not isinstance(self.agent, dict):
            raise TillerError(f"In {self.path}, [agent] is a table of settings. Name the agent in the command.")
        self.agent = swap_none(self.agent)
        self.made_for: str | None = values.pop("made_for", None)
        self.passed_in_code: list[str] = values.pop("passed_in_code", [])
        self.out: str | None = values.pop("out", None)
        try:
            self.options = overlay(Options, {}, values)
            Options(**self.options)
        except TillerError as error:
            raise TillerError(f"In {self.path}: {error}") from None

    def under(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for `train`: those `given`, and this file's for the rest."""
        if missing := [name for name in self.passed_in_code if given.get(name) is None]:
            raise TillerError(f"{self.path} cannot hold the {' and '.join(missing)} of its run. Pass that again.")
        ours = Options(**self.options)
        merged = {"out": self.out} | {name: getattr(ours, name) for name in self.options} | dict(given)
        for name in ("columns", "env_options"):
            if name in self.options and given.get(name) is not None:
                merged[name] = fill_defaults(given[name], self.options[name])
        return merged


def takes_config_file(train: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Fill in the keywords that the caller left out from `config`. Inside, a default looks the same as a choice."""

    @functools.wraps(train)
    def wrapper(*positional: Any, **given: Any) -> _Result:
        if given.get("config") is not None:
            given = ConfigFile(given["config"]).under(given)
        return train(*positional, **given)

    return wrapper


def config_toml(record: Mapping[str, Any]) -> str:
    """A run's record as a file that repeats the run."""
    values = {"made_for": record["agent"], "passed_in_code": record["passed_in_code"]}
    values |= _without_none(recorded_options(record))
    return tomli_w.dumps(values | {"agent": _swap(record["settings"], None, _NONE)})


def swap_none(from_toml: Mapping[str, Any]) -> dict[str, Any]:
    return _swap(from_toml, _NONE, None)


def _swap(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _swap(part, old, new) for key, part in value.items()}
    return new if value == old else value


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if value is not None}
    return {key: _without_none(value) if isinstance(value, Mapping) else value for key, value in kept.items()}
