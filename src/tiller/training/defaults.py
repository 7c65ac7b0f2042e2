"""Where the settings that the user did not name come from, and which of those they named do nothing."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from tiller.core import AgentConfig, Box, Setup, TillerError, spec_leaves
from tiller.core.config import dotted, overlay, require_known
from tiller.envs.making import EnvSource, env_family
from tiller.training.blueprint import agent_name
from tiller.training.options import ConfigFile, Options
from tiller.training.run import Run, RunSource

# A plant's log is narrow. Past this many updates, policies learn to exploit their critics' errors and get worse.
_MOST_PLANT_UPDATES = 8_000
_LACKING = {
    "online": "without --env-steps",
    "logs": "without --data",
    "continuous": "with discrete actions",
    "discrete": "with continuous actions",
    "images": "without images",
    "evaluation": "without evaluation, which needs --env and --eval-episodes above 0",
}
_REPLAY_NEEDS = {"online": ("replay",), "logs": ("replay.logged_share",), "replay.priority": ("replay.importance",)}
_OPTION_NEEDS = {"online": ("env_processes", "collectors"), "evaluation": ("eval_every", "eval_episodes")}


def default_settings(
    config_type: type[AgentConfig],
    preset: str | None,
    online_env: EnvSource | None,
    init: RunSource | None,
    *,
    has_task: bool,
) -> tuple[str | None, dict[str, Any]]:
    """The name of the preset in force, and the settings that it and the run `init` supply.

    With no preset named, online training takes the one for its family of environments, and training with a task takes
    "plant". "none" takes none.
    """
    presets, inherited = getattr(config_type, "presets", {}), {}
    if init is not None:
        earlier = Run(init).config
        if earlier["agent"] != agent_name(config_type):
            raise TillerError(
                f"--init needs a run of {agent_name(config_type)}, and {init} trained {earlier['agent']}."
            )
        inherited = earlier["settings"]
    elif preset is None and has_task and "plant" in presets:
        preset = "plant"
    elif preset is None and online_env is not None and (family := env_family(online_env)) in presets:
        preset = family
    if preset in (None, "none"):
        return None, inherited
    require_known(str(preset), presets, f"a preset of {config_type.__name__}")
    return preset, {**inherited, **presets[preset]}


def default_updates(config: Any, steps: int, *, has_task: bool) -> int:
    """One update for each logged step, within the range that the agent's config gives."""
    fewest, most = config.default_updates
    updates: int = min(max(round(steps, -3), fewest), most)
    return min(updates, _MOST_PLANT_UPDATES) if has_task else updates


def with_file(config_type: type[AgentConfig], defaults: Mapping[str, Any], file: ConfigFile | None) -> dict[str, Any]:
    """`defaults`, with the agent's settings from a file on top."""
    if file is None:
        return dict(defaults)
    if file.made_for not in (None, agent_name(config_type)):
        raise TillerError(f"{file.path} was made for {file.made_for}, not for {agent_name(config_type)}.")
    if file.agent and not hasattr(config_type, "__pydantic_fields__"):
        raise TillerError(f"To take settings from a file, declare {config_type.__name__} with tiller.core.settings.")
    try:
        return overlay(config_type, defaults, file.agent)
    except TillerError as error:
        raise TillerError(f"In {file.path}: {error}") from None


def idle_settings(
    config: Any, defaults: Mapping[str, Any], options: Options, setup: Setup, *, evaluates: bool
) -> Iterator[str]:
    """A sentence for each setting that the user changed from `defaults`, and that does nothing in this run.

    A config's `needs` maps a condition to the settings that matter only under it. A condition is a key of `_LACKING`,
    or the name of another setting that must be on, or with "not " before it, off.
    """
    actions, observations = (spec_leaves(spec).values() for spec in (setup.specs.action, setup.specs.observation))
    chosen = dotted(dataclasses.asdict(config))
    holds = chosen | {
        "online": setup.env_steps,
        "logs": setup.statistics,
        "continuous": any(isinstance(leaf, Box) for leaf in actions),
        "discrete": any(not isinstance(leaf, Box) for leaf in actions),
        "images": any(isinstance(leaf, Box) and leaf.is_image for leaf in observations),
        "evaluation": evaluates or (options.eval_episodes == 0 and not options.eval_every),
    }
    usual = dotted(_field_defaults(type(config))) | dotted(defaults)
    groups: list[tuple[str, Any, Any, Any]] = [
        ("agent.", chosen, usual, [*getattr(config, "needs", {}).items(), *_REPLAY_NEEDS.items()]),
        ("", vars(options), vars(Options()), list(_OPTION_NEEDS.items())),
    ]
    for prefix, values, baseline, needs in groups:
        for name in (name for name in values if _differs(values[name], baseline.get(name, values[name]))):
            for condition, names in needs:
                setting, unless = condition.removeprefix("not "), condition.startswith("not ")
                if bool(holds.get(setting, True)) == unless and (name in names or name.split(".")[0] in names):
                    reason = _LACKING.get(condition, f"while agent.{setting} is {'set' if unless else 'off'}")
                    yield f"{prefix}{name} has no effect {reason}."
                    break


def _field_defaults(config_type: Any) -> dict[str, Any]:
    values = {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in dataclasses.fields(config_type)
    }
    return {name: dataclasses.asdict(v) if dataclasses.is_dataclass(v) else v for name, v in values.items()}  # type: ignore[arg-type]


def _differs(value: Any, usual: Any) -> bool:
    return bool(value != (tuple(usual) if isinstance(usual, list) else usual))
