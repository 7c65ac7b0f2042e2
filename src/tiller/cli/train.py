import dataclasses
from pathlib import Path
from typing import Annotated, Any

import tyro

from tiller.agents import CONFIGS
from tiller.cli._shared import import_named, parse
from tiller.core import TillerError
from tiller.core.config import require_known
from tiller.data import Columns
from tiller.envs import EnvOptions
from tiller.nn import Precision
from tiller.training import train
from tiller.training.defaults import default_settings

_USAGE = f"tiller train AGENT [OPTIONS], where AGENT is {', '.join(CONFIGS)}, or module:Config for your own"


@dataclasses.dataclass(kw_only=True)
class Arguments:
    data: Path | None = None
    """The logs: a CSV, D4RL or d3rlpy 1.x file, or a Minari folder."""
    env: str | None = None
    """A Gymnasium id, to learn in, or only for its spaces and evaluation. module:Id imports the module first."""
    updates: int | None = None
    """How many updates to make from the logs."""
    env_steps: int | None = None
    """How many steps to take in the environment, after any updates from the logs."""
    init: Path | None = None
    """Start from this run of the same agent. Its settings are the defaults."""
    seed: int = 0
    """Seeds the networks, the sampling and the environments."""
    out: Path | None = None
    """The run's folder, which must be new or empty. By default a new one under runs/."""
    preset: str | None = None
    """Named settings, or none. Flags apply on top. Online, the default suits the environment's family."""
    encoder: str | None = None
    """module:name of your own encoder, which takes a spec and gives an nn.Module."""
    checkpoint_every: int | None = None
    """By default a tenth of the budget."""
    eval_every: int | None = None
    """By default a fifth of the budget."""
    eval_episodes: int = 10
    """Episodes in each evaluation during training; 0 for none."""
    device: str = "cpu"
    """auto, cpu, cuda, cuda:N or mps."""
    precision: Precision = "auto"
    """auto uses bf16 in wide hidden layers where the processor has it."""
    threads: int | None = None
    """By default 1 for small batches, and up to 8 for large ones."""
    env_processes: bool = False
    """Step each environment in a process of its own."""
    env_options: EnvOptions = dataclasses.field(default_factory=EnvOptions)
    columns: Columns = dataclasses.field(default_factory=Columns)


def main(argv: list[str]) -> None:
    if argv[:1] in (["-h"], ["--help"]):
        print(f"usage: {_USAGE}.\nEach agent has settings of its own: see tiller train AGENT --help.\n")
        parse(Arguments, "train AGENT", argv)
    if not argv or argv[0].startswith("-"):
        raise TillerError(f"Name the agent first: {_USAGE}.")
    name, *flags = argv
    config_type = _config_type(name)
    given = _parse(name, flags, config_type, {})
    _, defaults = default_settings(config_type, given["preset"], given["env_steps"] and given["env"], given["init"])
    if defaults:  # Parsed again, since only the parser knows which settings were given as flags.
        given = _parse(name, flags, config_type, {"default_factory": lambda: config_type(**defaults)})
    run = train(**given | {"encoder": import_named(given["encoder"])})
    print(f"The run is in {run.path}.")


def _config_type(name: str) -> Any:
    if ":" not in name:
        require_known(name, CONFIGS, "an agent")
        return CONFIGS[name]
    found = import_named(name)
    if not (isinstance(found, type) and dataclasses.is_dataclass(found) and hasattr(found, "build")):
        raise TillerError(f"{name} is not an agent's config: a dataclass with a build(setup) method.")
    return found


def _parse(name: str, flags: list[str], config_type: type, default: dict[str, Any]) -> dict[str, Any]:
    fields = [("agent", Annotated[config_type, tyro.conf.FlagConversionOff], dataclasses.field(**default))]
    arguments = dataclasses.make_dataclass("Train", fields, bases=(Arguments,), kw_only=True)
    arguments.__doc__ = f"Train {name}. Presets: {', '.join(getattr(config_type, 'presets', ())) or 'none'}."
    return dict(vars(parse(arguments, f"train {name}", flags)))
