"""The connection between two hosts' launchers, through which they live and die as one.

Each message is a line of JSON. The kernel's keep-alive probes, and not the launcher, notice a cut link.
"""

import json
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from threading import Thread
from typing import Any

from text_generation_server.errors import StartupError
from text_generation_server.launcher.addresses import IpAddress
from text_generation_server.launcher.supervisor import Supervisor

_SILENT_SECONDS = 10
_MAX_MESSAGE_BYTES = 1 << 16
# Linux has them all.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 1,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": _SILENT_SECONDS - 1,
    "TCP_USER_TIMEOUT": _SILENT_SECONDS * 1000,
}


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._connection, self._lines = connection, connection.makefile("rb")
        self.own_address: IpAddress = ip_address(connection.getsockname()[0])
        self.peer_address: IpAddress = ip_address(connection.getpeername()[0])
        # All that has come since `watch`.
        self.heard: dict[str, Any] = {}

    def send(self, **message: object) -> None:
        # If the link is lost, whoever reads from it will say so.
        with suppress(OSError):
            self._connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout: float | None = None) -> dict[str, Any]:
        """Raises OSError if nothing like a message comes."""
        self._connection.settimeout(timeout)
        line = self._lines.readline(_MAX_MESSAGE_BYTES)
        with suppress(ValueError, RecursionError):
            if isinstance(message := json.loads(line), dict):
                return message
        raise ConnectionError("what came is not from a launcher" if line else "the connection was closed")

    def watch(self, peer: str, supervisor: Supervisor) -> None:
        """From now on, what happens to the peer happens to `supervisor`."""
        Thread(target=self._listen, args=(peer, supervisor), daemon=True).start()

    def close(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()

    def _listen(self, peer: str, supervisor: Supervisor) -> None:
        try:
            while "ended" not in self.heard:
                self.heard |= self.receive()
                if "drain" in self.heard:
                    supervisor.request_stop(signal.SIGTERM)
        except OSError as error:
            supervisor.report_failure(f"{peer} is lost: {error.strerror or error}.")
        else:
            if reason := self.heard["ended"]:
                supervisor.report_failure(f"{peer} reports: {reason}")
            else:
                supervisor.request_stop(signal.SIGINT)


@contextmanager
def saying_goodbye(links: Sequence[Link]) -> Iterator[None]:
    """Tells those who are in `links` when the block ends whether it was asked to, and if not, why it did."""
    reason: str | None = "Its launcher failed."
    try:
        yield
    except KeyboardInterrupt:
        reason = None
        raise
    except StartupError as error:
        reason = str(error)
        raise
    finally:
        for link in links:
            link.send(ended=reason)
            link.close()
