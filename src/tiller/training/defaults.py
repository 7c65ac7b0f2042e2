"""Where the settings that the user did not name come from: an earlier run, a named preset, or the environment."""

from typing import Any

from tiller.core import AgentConfig, TillerError
from tiller.core.config import require_known
from tiller.envs.making import EnvSource, env_family
from tiller.training.blueprint import agent_name
from tiller.training.run import Run, RunSource


def default_settings(
    config_type: type[AgentConfig], preset: str | None, online_env: EnvSource | None, init: RunSource | None
) -> tuple[str | None, dict[str, Any]]:
    """The name of the preset in force, and the settings that it and the run `init` supply.

    With no preset named, online training takes the one for its family of environments, and "none" takes none.
    """
    presets, inherited = getattr(config_type, "presets", {}), {}
    if init is not None:
        earlier = Run(init).config
        if earlier["agent"] != agent_name(config_type):
            raise TillerError(
                f"--init needs a run of {agent_name(config_type)}, and {init} trained {earlier['agent']}."
            )
        inherited = earlier["settings"]
    elif preset is None and online_env is not None and (family := env_family(online_env)) in presets:
        preset = family
    if preset in (None, "none"):
        return None, inherited
    require_known(str(preset), presets, f"a preset of {config_type.__name__}")
    return preset, {**inherited, **presets[preset]}
