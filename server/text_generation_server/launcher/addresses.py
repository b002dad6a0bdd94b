"""IP addresses and TCP ports, for the router and for the shards' rendezvous."""

import socket
from ipaddress import IPv4Address, IPv6Address

from text_generation_server.system.sockets import AddressFlags, bound_socket

IpAddress = IPv4Address | IPv6Address
LOOPBACK = IPv4Address("127.0.0.1")
_IPV6_LOOPBACK = IPv6Address("::1")


def client_address(host: IpAddress) -> IpAddress:
    """Returns the address at which a client on this machine finds a server that listens on `host`."""
    if not host.is_unspecified:
        return host
    return LOOPBACK if host.version == 4 else _IPV6_LOOPBACK


def authority(host: IpAddress, port: int) -> str:
    """Spells a host and a port as a URL does."""
    return f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"


def probe_port(host: str, port: int, flags: AddressFlags) -> int:
    """Returns `port`, or any free port for 0. Raises StartupError if a server could not listen there."""
    with bound_socket(host, port, flags) as probe:
        return local_port(probe)


def local_port(bound: socket.socket) -> int:
    _, port, *_ = bound.getsockname()
    return int(port)


def accepts_connections(host: IpAddress, port: int) -> bool:
    try:
        socket.create_connection((str(host), port), timeout=1).close()
    except OSError:
        return False
    return True
