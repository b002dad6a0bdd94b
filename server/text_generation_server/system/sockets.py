"""Resolving, binding and reading sockets, in the same way for the launcher and the shards."""

import errno
import socket
from contextlib import ExitStack
from typing import Any

from text_generation_server.system.errors import StartupError

# Which flags an error should name.
HTTP_FLAGS = "--hostname", "--port"
MASTER_FLAGS = "--master-addr", "--master-port"
# The variable that tells a shard by which address its host reaches the other hosts.
OWN_ADDRESS = "BENTHIC_OWN_ADDRESS"


def first_address(host: str, port: int | None) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """IPv4 if there is one: every process makes the same choice, and a name may have IPv6 on a machine with none."""
    family, *_, address = min(socket.getaddrinfo(host, port or 0, type=socket.SOCK_STREAM))
    return family, address


def bound_socket(host: str, port: int | None, flags: tuple[str, str]) -> socket.socket:
    host_flag, port_flag = flags
    try:
        family, address = first_address(host, port)
        with ExitStack() as on_failure:
            bound = on_failure.enter_context(socket.socket(family))
            # As servers do, or the closed connections of the last run would count as use.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            on_failure.pop_all()
            return bound
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is already in use on {host}: choose another with {port_flag}") from None
        raise StartupError(f"Cannot listen at this {host_flag} ({host}) and {port_flag}: {error}") from None


def read_exactly(connection: socket.socket, count: int) -> bytes:
    """Raises OSError if the connection ends first."""
    data = bytearray()
    while len(data) < count:
        if not (more := connection.recv(count - len(data))):
            raise ConnectionError("the connection was closed")
        data += more
    return bytes(data)
