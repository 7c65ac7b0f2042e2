"""What a checkpoint records so that its agent can be built again, with no import path and no pickle."""

from collections.abc import Mapping
from typing import Any

import pydantic

from tiller.agents import CONFIGS
from tiller.agents._model_based import setup_for
from tiller.core import Agent, AgentConfig, EncoderFactory, Setup, Specs, TillerError, preserve_rng
from tiller.core.declared_action import DeclaredAction
from tiller.core.specs import Box, ChannelsLastBox, Leaf, height_axis, spec_from_json, spec_leaves, spec_to_json
from tiller.core.trees import map_tree
from tiller.tasks import Task


def agent_name(config_type: type[AgentConfig]) -> str:
    """The command's name for a built-in agent, and the bare class name for any other."""
    return next((name for name, known in CONFIGS.items() if known is config_type), config_type.__name__)


def agent_manifest(config: AgentConfig, setup: Setup, task: Task | None) -> dict[str, Any]:
    try:
        settings = pydantic.TypeAdapter(type(config)).dump_python(config, mode="json")
    except (pydantic.PydanticUserError, ValueError):
        raise TillerError(
            f"{type(config).__name__} must be a dataclass of numbers, text and tuples, to be saved."
        ) from None
    return {
        "agent": agent_name(type(config)),
        "settings": settings,
        "own_encoder": setup.encoder is not None,
        "specs": {part: spec_to_json(getattr(setup.specs, part)) for part in ("observation", "action", "reward")},
        "declared_action": setup.specs.declared_action and setup.specs.declared_action.to_json(),
        "finds_image_axes": not any(
            isinstance(leaf, ChannelsLastBox) for leaf in spec_leaves(setup.specs.observation).values()
        ),
        "task": task and task.to_dict(),
    }


def recorded_task(manifest: Mapping[str, Any]) -> Task | None:
    task = manifest.get("task")
    return None if task is None else Task.from_dict(task)


def recorded_settings(manifest: Mapping[str, Any], config_type: type[AgentConfig]) -> dict[str, Any]:
    """A setting that is newer than the run takes the value that does what the run did."""
    settings = dict(manifest["settings"])
    from_first_release = agent_name(config_type) == "cql" and "reward_scaling" not in settings
    if from_first_release and settings["tau"] is None and isinstance(read_specs(manifest).action, Box):
        settings["tau"] = 0.005  # What None stood for then.
    return {**getattr(config_type, "earlier_defaults", {}), **settings}


def read_specs(manifest: Mapping[str, Any]) -> Specs:
    specs, declared = manifest["specs"], manifest.get("declared_action")
    parts = {part: spec_from_json(spec) for part, spec in specs.items()}
    if not manifest.get("finds_image_axes"):
        parts["observation"] = map_tree(_channels_last, parts["observation"])
    return Specs(**parts, declared_action=DeclaredAction.from_json(declared) if declared else None)


def _channels_last(leaf: Leaf) -> Leaf:
    if isinstance(leaf, Box) and leaf.is_image and (len(leaf.shape) != 3 or height_axis(leaf)):
        return ChannelsLastBox(leaf.shape, leaf.low, leaf.high, leaf.dtype)
    return leaf


def agent_from_manifest(
    manifest: Mapping[str, Any], config_type: type[AgentConfig] | None, encoder: EncoderFactory | None
) -> Agent:
    """An untrained agent with the shapes of the one described. The user must hand over any code of their own."""
    config = read_config(manifest, config_type, encoder)
    with preserve_rng():
        return config.build(
            setup_for(config, Setup(specs=read_specs(manifest), updates=1, encoder=encoder), recorded_task(manifest))
        )


def read_config(
    manifest: Mapping[str, Any], config_type: type[AgentConfig] | None, encoder: EncoderFactory | None
) -> AgentConfig:
    name = manifest["agent"]
    config_type = config_type or CONFIGS.get(name)
    if config_type is None:
        raise TillerError(
            f"This run trained {name}, which is not built in, and opening a run never imports code."
            f" Pass the class: --agent MODULE:{name}, or agent={name} in Python."
        )
    if agent_name(config_type) != name:
        raise TillerError(f"This run trained {name}, not {agent_name(config_type)}.")
    if manifest["own_encoder"] != (encoder is not None):
        fix = "with an encoder of your own. Pass it again" if encoder is None else "without an encoder. Leave it out"
        raise TillerError(f"This run was trained {fix} (--encoder MODULE:NAME, or encoder= in Python).")
    try:
        return pydantic.TypeAdapter(config_type).validate_python(recorded_settings(manifest, config_type))
    except pydantic.ValidationError as error:
        raise TillerError(f"The saved settings do not fit {config_type.__name__}: {error}") from None
