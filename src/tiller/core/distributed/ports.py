"""Reserve loopback ports for simulators and for the workers of a distributed run."""

import atexit
import socket
from contextlib import ExitStack

from tiller.core.errors import TillerError

_LAST_PORT = 65535
_RANDOM_TRIES = 200
_held = ExitStack()
atexit.register(_held.close)


def reserve_ports(count: int = 1, *, start: int | None = None) -> list[int]:
    """`count` consecutive free TCP ports on 127.0.0.1, held until this process exits.

    They are the first free run from `start` upwards, or one that the system picks. While they are held, no other
    reservation, plain `bind` or automatic choice of port gets them. On Linux, a server that sets `SO_REUSEADDR`, as
    torch's store and most others do, can listen on them, so there is no gap between reserving a port and using it.
    """
    if not 1 <= count <= _LAST_PORT:
        raise TillerError(f"count must be from 1 to {_LAST_PORT}, got {count}.")
    if start is not None and not 1 <= start <= _LAST_PORT:
        raise TillerError(f"start must be a port from 1 to {_LAST_PORT}, got {start}.")
    reason: object = f"ports end at {_LAST_PORT}"
    for first in [0] * _RANDOM_TRIES if start is None else range(start, _LAST_PORT - count + 2):
        with ExitStack() as attempt:
            try:
                ports = [_hold(first, attempt)]
                ports += [_hold(ports[0] + offset, attempt) for offset in range(1, count)]
            except (OSError, OverflowError) as error:
                reason = error
                continue
            _held.push(attempt.pop_all())
            return ports
    raise TillerError(f"Found no {count} consecutive free ports: {reason}.")


def _hold(port: int, stack: ExitStack) -> int:
    holder = stack.enter_context(socket.socket())
    holder.bind(("127.0.0.1", port))
    # Set only after binding: two reservations then exclude each other, yet the intended server can still bind.
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]
