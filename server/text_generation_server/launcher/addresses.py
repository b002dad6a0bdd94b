"""The TCP addresses of the router and of the shards' rendezvous."""

import errno
import socket
from contextlib import ExitStack
from ipaddress import IPv4Address, IPv6Address, ip_address

from loguru import logger

from text_generation_server.errors import StartupError

IpAddress = IPv4Address | IPv6Address

# Which flags an error should name.
HTTP_FLAGS = "--hostname", "--port"
MASTER_FLAGS = "--master-addr", "--master-port"


def bind_address(hostname: str) -> IpAddress:
    name = hostname.strip()
    if name.lower() == "localhost":
        return ip_address("127.0.0.1")
    try:
        return ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        # Containers set HOSTNAME to their own name. Resolving it would shut out port-forwards and sidecars.
        logger.warning("Hostname {!r} is not an IP address: listening on 0.0.0.0", hostname)
        return ip_address("0.0.0.0")


def client_address(host: IpAddress) -> IpAddress:
    """Where a client on this machine finds a server that listens on `host`."""
    return ip_address("127.0.0.1" if host.version == 4 else "::1") if host.is_unspecified else host


def authority(host: IpAddress, port: int) -> str:
    return f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"


def http_url(host: IpAddress, port: int) -> str:
    return f"http://{authority(host, port)}"


def free_port(host: str, port: int | None, flags: tuple[str, str]) -> int:
    """`port` if a server could listen there now, or any such port for None."""
    with bound_socket(host, port, flags) as probe:
        return int(probe.getsockname()[1])


def bound_socket(host: str, port: int | None, flags: tuple[str, str]) -> socket.socket:
    host_flag, port_flag = flags
    try:
        # A name such as localhost may have an IPv6 address on a machine that has no IPv6.
        family, *_, address = min(socket.getaddrinfo(host, port or 0, type=socket.SOCK_STREAM))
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


def accepts_connections(host: IpAddress, port: int) -> bool:
    try:
        socket.create_connection((str(host), port), timeout=1).close()
    except OSError:
        return False
    return True
