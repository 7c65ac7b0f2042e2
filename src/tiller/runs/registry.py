"""Code that the user names in a command or a sweep. Names stored in a run never come here."""

import dataclasses
import pkgutil
from typing import Any

from tiller.agents import CONFIGS
from tiller.core import TillerError
from tiller.core.errors import require_known


def import_named(reference: str | None) -> Any:
    """The object that "module:Name" refers to."""
    try:
        return reference and pkgutil.resolve_name(reference)
    except (ImportError, AttributeError, ValueError) as error:
        raise TillerError(f"Cannot import '{reference}' as module:Name: {error}") from None


def with_own_code(given: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments, with the agent and the encoder that they name imported."""
    return given | {name: import_named(given[name]) for name in ("agent", "encoder")}


def named_config(name: str) -> Any:
    """The config class of a built-in agent, or the one that "module:Config" refers to."""
    if ":" not in name:
        require_known(name, CONFIGS, "an agent")
        return CONFIGS[name]
    found = import_named(name)
    if not (isinstance(found, type) and dataclasses.is_dataclass(found) and hasattr(found, "build")):
        raise TillerError(f"{name} is not an agent's config: a dataclass with a build(setup) method.")
    return found
