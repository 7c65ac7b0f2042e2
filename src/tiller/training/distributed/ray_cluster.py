"""Connecting to Ray."""

import contextlib
import importlib
import importlib.util
import logging
import os
from collections.abc import Iterator
from typing import Any

from tiller.core import TillerError
from tiller.core.messages import how_to_install


@contextlib.contextmanager
def connected(address: str | None, processes: int = 1) -> Iterator[Any]:
    """The `ray` module, joined to the cluster at `address`, or else to a local one for `processes` workers."""
    if not importlib.util.find_spec("ray"):
        raise TillerError(f"Ray is an extra. {how_to_install('ray')}")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray = importlib.import_module("ray")
    if ray.is_initialized():
        yield ray
        return
    where = {"address": address} if address else {"address": "local", "num_cpus": processes}
    try:
        ray.init(**where, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, ValueError) as error:
        raise TillerError(f"Cannot reach Ray at {address or 'this machine'}: {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()
