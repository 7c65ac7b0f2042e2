"""Keeping parts of an update out of `torch.compile`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def uncompiled(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """As `torch.compiler.disable`, which would import the compiler, for seconds, in programs that never use it."""

    @functools.wraps(function)
    def wrapper(*given: Any, **keywords: Any) -> _Result:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*given, **keywords)

    return wrapper
