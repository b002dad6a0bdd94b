"""The TCP addresses of the router and of the shards' rendezvous."""

import socket
from ipaddress import IPv4Address, IPv6Address, ip_address

from loguru import logger

from text_generation_server.sockets import bound_socket

IpAddress = IPv4Address | IPv6Address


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


def accepts_connections(host: IpAddress, port: int) -> bool:
    try:
        socket.create_connection((str(host), port), timeout=1).close()
    except OSError:
        return False
    return True
