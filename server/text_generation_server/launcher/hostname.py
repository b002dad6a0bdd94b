"""The address that the HTTP port listens on: loopback, unless a flag or a container calls for more."""

import os
import re
import socket
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from text_generation_server.launcher.addresses import LOOPBACK, IpAddress
from text_generation_server.system.errors import StartupError
from text_generation_server.system.sockets import first_address

_ALL_INTERFACES = "0.0.0.0"
# Docker's short id, or a pod's name, which ends in two generated parts.
_GENERATED_NAME = re.compile(r"[0-9a-f]{12}|[a-z0-9-]+-[a-z0-9]{4,10}-[a-z0-9]{5}")


def default_hostname(root: Path = Path("/")) -> str:
    """Stands in for a missing --hostname.

    HOSTNAME is TGI's variable for that flag, but shells and container runtimes also set it, to the machine's name.
    Only an address there is taken as the user's choice.
    """
    name = os.environ.get("HOSTNAME", "").strip()
    if literal_address(name) is not None:
        return name
    if set_by_image := os.environ.get("BENTHIC_DEFAULT_HOSTNAME"):
        return set_by_image
    # Listening at the container's own address would shut out port-forwards and sidecars.
    return _ALL_INTERFACES if name and _names_a_container(name, root) else str(LOOPBACK)


def bind_address(hostname: str) -> IpAddress:
    if (address := literal_address(hostname)) is not None:
        return address
    if not hostname.strip():
        raise StartupError("--hostname is empty: give an IP address, or 0.0.0.0 for all interfaces")
    try:
        return _resolve(hostname.strip())
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"--hostname {hostname!r} cannot be resolved ({error}): give an IP address, or 0.0.0.0 for all interfaces"
        ) from None


def literal_address(hostname: str) -> IpAddress | None:
    """None for a name that has to be looked up."""
    name = hostname.strip()
    if name.lower() == "localhost":
        return LOOPBACK
    with suppress(ValueError):
        return ip_address(name.removeprefix("[").removesuffix("]"))
    return None


def _resolve(name: str) -> IpAddress:
    _, address = first_address(name, None)
    return ip_address(address[0])


def _names_a_container(name: str, root: Path) -> bool:
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        return True
    has_mark = (root / ".dockerenv").exists() or (root / "run/.containerenv").exists()
    # Toolbx and Distrobox are desktop shells, on the machine's own network.
    in_container = has_mark and not (root / "run/.toolboxenv").exists()
    if not in_container and _first_label(name) == _first_label(socket.gethostname()):
        return False
    try:
        # A runtime maps a container's name to its own interface. With the host's network, it maps to loopback.
        return not _resolve(name).is_loopback and in_container
    except (OSError, UnicodeError):
        # Otherwise it may be a stale or inherited name, or DNS may be down.
        return in_container or bool(_GENERATED_NAME.fullmatch(name))


def _first_label(name: str) -> str:
    return name.partition(".")[0].lower()
