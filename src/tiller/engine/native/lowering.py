"""Turns each recorded operator into instructions, or leaves it to torch."""

import functools
from collections.abc import Callable
from typing import Any

from tiller.engine.native import rules  # noqa: F401 (registers them)
from tiller.engine.native.builder import RULES, Builder, Rule, require
from tiller.engine.native.codegen import STORED_TYPES
from tiller.engine.recording import Call, Recording


def lower(recording: Recording, is_for_torch: Callable[[int], bool]) -> Builder:
    build = Builder(recording.sizes, is_for_torch)
    for call in recording.calls:
        done = len(build.instructions)
        try:
            _lower_call(build, call)
        except NotImplementedError:
            build.instructions[done:] = [call]
    return build


def _lower_call(build: Builder, call: Call) -> None:
    name, lower_with, defaults = _rule_for(call.function)
    require(not call.has_effects and all(view.dtype in STORED_TYPES for view in (*call.reads, *call.writes)))
    require(name in ("cat", "log_sigmoid_backward") or all(0 not in view.shape for view in call.reads))
    lower_with(build, defaults | dict(zip(defaults, call.arguments, strict=False)) | call.keywords, call.results)


@functools.cache
def _rule_for(operator: Any) -> tuple[str, Rule, dict[str, Any]]:
    """An operator's in-place form has the same rule, since its result is then its first argument."""
    require(getattr(operator, "namespace", None) == "aten")
    name = operator.overloadpacket.__name__.removesuffix("_")
    require(name in RULES)
    return name, RULES[name], {each.name: each.default_value for each in operator._schema.arguments}
