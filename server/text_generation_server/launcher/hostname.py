"""The address that the HTTP port listens on. It is loopback, unless --hostname or a container calls for more."""

import os
import re
import socket
from ipaddress import ip_address
from pathlib import Path

from text_generation_server.launcher.addresses import LOOPBACK, IpAddress
from text_generation_server.system.errors import StartupError
from text_generation_server.system.sockets import resolve_address

_ALL_INTERFACES = "0.0.0.0"
# This matches Docker's short container id, or a pod's name, which ends in two generated parts.
_GENERATED_NAME = re.compile(r"[0-9a-f]{12}|[a-z0-9-]+-[a-z0-9]{4,10}-[a-z0-9]{5}")


def default_hostname(root: Path = Path("/")) -> str:
    """Returns the value of --hostname when that flag is not given.

    HOSTNAME is TGI's variable for the flag, but shells and container runtimes also set it, to the machine's name.
    Only an address there is taken as the user's choice.
    """
    name = os.environ.get("HOSTNAME", "").strip()
    if parse_ip_address(name) is not None:
        return name
    if set_by_image := os.environ.get("BENTHIC_DEFAULT_HOSTNAME"):
        return set_by_image
    # Listening only at the container's own address would shut out port-forwards and sidecars.
    if name and _is_container_name(name, root):
        return _ALL_INTERFACES
    return str(LOOPBACK)


def resolve_hostname(hostname: str) -> IpAddress:
    """Returns the IP address for a value of --hostname."""
    if (address := parse_ip_address(hostname)) is not None:
        return address
    if not hostname.strip():
        raise StartupError("--hostname is empty: give an IP address, or 0.0.0.0 for all interfaces")
    try:
        return _look_up(hostname.strip())
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"--hostname {hostname!r} cannot be resolved ({error}): give an IP address, or 0.0.0.0 for all interfaces"
        ) from None


def parse_ip_address(hostname: str) -> IpAddress | None:
    """Parses an IP address or "localhost". Returns None for any other name, which needs a DNS look-up."""
    name = hostname.strip()
    if name.lower() == "localhost":
        return LOOPBACK
    try:
        return ip_address(name.removeprefix("[").removesuffix("]"))
    except ValueError:
        return None


def _look_up(name: str) -> IpAddress:
    _, (host, *_) = resolve_address(name, None)
    return ip_address(host)


def _is_container_name(name: str, root: Path) -> bool:
    """Returns True if the name in HOSTNAME belongs to a container that has a network of its own."""
    if os.environ.get("KUBERNETES_SERVICE_HOST"):
        return True
    has_marker_file = (root / ".dockerenv").exists() or (root / "run/.containerenv").exists()
    # Toolbx and Distrobox are desktop shells, on the machine's own network.
    in_container = has_marker_file and not (root / "run/.toolboxenv").exists()
    if not in_container and _first_label(name) == _first_label(socket.gethostname()):
        return False
    try:
        address = _look_up(name)
    except (OSError, UnicodeError):
        # The name may be stale or inherited, or DNS may be down, so a failure alone proves nothing.
        return in_container or bool(_GENERATED_NAME.fullmatch(name))
    # A runtime maps a container's name to its own interface. With the host's network, it maps the name to loopback.
    return in_container and not address.is_loopback


def _first_label(name: str) -> str:
    return name.partition(".")[0].lower()
