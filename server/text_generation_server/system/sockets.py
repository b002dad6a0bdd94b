"""Socket helpers, so that the launcher and the shards resolve, bind and read in the same way."""

import errno
import socket
from contextlib import ExitStack
from typing import Any, NamedTuple

from text_generation_server.system.errors import StartupError


class AddressFlags(NamedTuple):
    """The pair of launcher flags that set an address, for an error to name."""

    host: str
    port: str


HTTP_FLAGS = AddressFlags("--hostname", "--port")
MASTER_FLAGS = AddressFlags("--master-addr", "--master-port")
# This environment variable tells a shard by which address its host reaches the other hosts.
OWN_ADDRESS_VARIABLE = "BENTHIC_OWN_ADDRESS"


def resolve_address(host: str, port: int | None) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """Returns the address family and the socket address for a host.

    It takes the lowest of the candidates, so that every process makes the same choice. That also puts IPv4 first,
    which matters where a name has an IPv6 address and the machine has no IPv6.
    """
    family, *_, address = min(socket.getaddrinfo(host, port or 0, type=socket.SOCK_STREAM))
    return family, address


def bound_socket(host: str, port: int | None, flags: AddressFlags) -> socket.socket:
    """Returns a TCP socket that is bound but not yet listening. A `port` of None or 0 takes any free port."""
    try:
        family, address = resolve_address(host, port)
        with ExitStack() as close_on_failure:
            bound = close_on_failure.enter_context(socket.socket(family))
            # Without SO_REUSEADDR, the last run's connections in TIME_WAIT would keep the port busy.
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            close_on_failure.pop_all()
            return bound
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is already in use on {host}: choose another with {flags.port}") from None
        raise StartupError(f"Cannot listen at this {flags.host} ({host}) and {flags.port}: {error}") from None


def read_exactly(connection: socket.socket, num_bytes: int) -> bytes:
    """Reads `num_bytes` bytes. Raises OSError if the connection ends first."""
    data = bytearray()
    while len(data) < num_bytes:
        received = connection.recv(num_bytes - len(data))
        if not received:
            raise ConnectionError("the connection was closed")
        data += received
    return bytes(data)
