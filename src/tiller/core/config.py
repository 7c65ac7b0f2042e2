"""Agent settings: frozen, keyword-only dataclasses that check their values."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias, TypeVar, dataclass_transform

import pydantic

from tiller.core.errors import TillerError, require_known

T = TypeVar("T")

Presets: TypeAlias = Mapping[str, Mapping[str, Any]]
"""The type of a config's `presets`: named sets of settings."""
Count = Annotated[int, pydantic.Field(gt=0)]
Positive = Annotated[float, pydantic.Field(gt=0)]
NonNegative = Annotated[float, pydantic.Field(ge=0)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
PositiveShare = Annotated[float, pydantic.Field(gt=0, le=1)]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings(cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass that refuses unknown names and values outside their annotations."""
    checks = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    checked: Any = pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=checks)
    validate = checked.__init__

    @functools.wraps(validate)
    def init(self: T, **values: Any) -> None:
        names = [field.name for field in dataclasses.fields(checked)]
        for name in values:
            require_known(name, names, f"a setting of {cls.__name__}")
        try:
            validate(self, **values)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = f"{cls.__name__}.{first['loc'][0]} = {first['input']!r}" if first["loc"] else cls.__name__
            raise TillerError(f"{where}: {first['msg'].removeprefix('Value error, ')}.") from None
        object.__setattr__(self, "_given", frozenset(values))

    checked.__init__ = init
    return checked


def preset(config_type: type[T], name: str, **changes: Any) -> T:
    """The settings listed under `name` in the class's `presets` mapping, with `changes` on top."""
    presets = getattr(config_type, "presets", {})
    require_known(name, presets, f"a preset of {config_type.__name__}")
    return config_type(**{**presets[name], **changes})


def fill_defaults(config: T, defaults: Mapping[str, Any]) -> T:
    """`config`, with `defaults` for the settings that its maker did not name, within nested settings too."""
    if not hasattr(config, "_given"):
        return config
    values = {}
    for field in dataclasses.fields(config):  # type: ignore[arg-type]
        name, value = field.name, getattr(config, field.name)
        if name not in config._given:
            value = defaults.get(name, value)
        elif hasattr(value, "_given") and callable(field.default_factory):
            value = fill_defaults(value, defaults.get(name) or dataclasses.asdict(field.default_factory()))
        values[name] = value
    return type(config)(**values)


def overlay(config_type: Any, under: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """The settings `over` on top of those `under`, both plain data, within nested settings too. Names are checked."""
    fields, merged = {field.name: field for field in dataclasses.fields(config_type)}, dict(under)
    for key, value in over.items():
        require_known(name := key.replace("-", "_"), fields, f"a setting of {config_type.__name__}")
        make = fields[name].default_factory
        if isinstance(value, Mapping) and callable(make) and dataclasses.is_dataclass(nested := make()):
            value = overlay(type(nested), under.get(name) or dataclasses.asdict(nested), value)  # type: ignore[arg-type]
        merged[name] = value
    return merged
