"""The check that a TCP port is free."""

import socket

import pytest

from text_generation_server.launcher.addresses import probe_port
from text_generation_server.system.errors import StartupError
from text_generation_server.system.sockets import HTTP_FLAGS


def test_a_port_is_busy_only_while_something_listens():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        with pytest.raises(StartupError, match=f"Port {port} is already in use.*--port"):
            probe_port(host, port, HTTP_FLAGS)
        # The side that closes first keeps the connection in TIME_WAIT.
        with socket.create_connection((host, port)):
            listener.accept()[0].close()
    assert probe_port(host, port, HTTP_FLAGS) == port
