import dataclasses
from pathlib import Path
from typing import Any

from tiller.agents import CONFIGS
from tiller.cli._shared import import_named, parse
from tiller.core import TillerError, preset
from tiller.core.config import require_known
from tiller.data import Columns
from tiller.nn import Precision
from tiller.training import train

_USAGE = f"tiller train AGENT [OPTIONS], where AGENT is {', '.join(CONFIGS)}, or module:Config for your own"


@dataclasses.dataclass(kw_only=True)
class Arguments:
    data: Path | None = None
    """The logs: a CSV, D4RL or d3rlpy 1.x file."""
    env: str | None = None
    """A Gymnasium id, for the spaces and for evaluation. module:Id imports the module first."""
    updates: int | None = None
    """How many updates to make from the logs."""
    seed: int = 0
    """Seeds the networks and the sampling."""
    out: Path | None = None
    """The run's folder, which must be new or empty. By default a new one under runs/."""
    preset: str | None = None
    """Named settings for the agent. Flags apply on top of them."""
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
    if given["preset"]:
        given = _parse(name, flags, config_type, {"default_factory": lambda: preset(config_type, given["preset"])})
    del given["preset"]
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
    fields = [("agent", config_type, dataclasses.field(**default))]
    arguments = dataclasses.make_dataclass("Train", fields, bases=(Arguments,), kw_only=True)
    arguments.__doc__ = f"Train {name}. Presets: {', '.join(getattr(config_type, 'presets', ())) or 'none'}."
    return vars(parse(arguments, f"train {name}", flags))
