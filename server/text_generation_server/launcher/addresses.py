"""The TCP addresses of the router and of the shards' rendezvous."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from text_generation_server.system.sockets import bound_socket

IpAddress = IPv4Address | IPv6Address
LOOPBACK = IPv4Address("127.0.0.1")


def client_address(host: IpAddress) -> IpAddress:
    """Where a client on this machine finds a server that listens on `host`."""
    return ip_address("127.0.0.1" if host.version == 4 else "::1") if host.is_unspecified else host


def authority(host: IpAddress, port: int) -> str:
    return f"{host}:{port}" if host.version == 4 else f"[{host}]:{port}"


def free_port(host: str, port: int | None, flags: tuple[str, str]) -> int:
    """`port` if a server could listen there now, or any such port for None."""
    with bound_socket(host, port, flags) as probe:
        return int(probe.getsockname()[1])


def accepts_connections(host: IpAddress, port: int) -> bool:
    try:
        socket.create_connection((str(host), port), timeout=1).close()
    except OSError:
        return False
    return True
