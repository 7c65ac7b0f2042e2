"""Importing torch takes seconds, so a package loads the names that need it only when they are first used."""

import importlib
import sys
from collections.abc import Callable
from typing import Any


def lazy_names(package: str, *modules: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. Its public names are looked for in its `modules`, in order."""
    names = vars(sys.modules[package])

    def load(name: str) -> Any:
        for module in modules if name in names["__all__"] else ():
            if name in (found := vars(importlib.import_module(f"{package}.{module}"))):
                return names.setdefault(name, found[name])
        raise AttributeError(f"module '{package}' has no attribute '{name}'")

    return load, lambda: list(names["__all__"])
