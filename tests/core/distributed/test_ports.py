import socket
import subprocess
import sys

import pytest

from tiller.core.distributed.ports import reserve_ports
from tiller.core.errors import TillerError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems share bound ports by other rules")


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_busy_port_in_the_range_is_stepped_over(count):
    with socket.create_server(("127.0.0.1", 0)) as server:
        busy = server.getsockname()[1]
        ports = reserve_ports(count, start=busy - count + 1)
    assert ports == list(range(ports[0], ports[0] + count))
    assert ports[0] > busy


def test_reservations_do_not_overlap():
    first = reserve_ports(3)
    assert min(reserve_ports(2, start=first[0])) > first[-1]


def test_another_process_cannot_take_a_reserved_port():
    code = f"import socket; socket.socket().bind(('127.0.0.1', {reserve_ports(2)[1]}))"
    assert "OSError" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


@linux_only
def test_the_intended_server_can_listen():
    address = ("127.0.0.1", reserve_ports()[0])
    with socket.create_server(address), socket.create_connection(address, timeout=5) as client:
        assert client.getpeername() == address


@pytest.mark.parametrize(("count", "start"), [(0, None), (1, 0), (1, 65536), (2, 65535)])
def test_impossible_requests_are_refused(count, start):
    with pytest.raises(TillerError, match="65535"):
        reserve_ports(count, start=start)
