"""The connection between two hosts' launchers, through which they live and die as one.

Each message is a JSON object. The kernel's keep-alive probes, and not the launcher, notice a cut link.
"""

import json
import signal
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from threading import Thread
from typing import Any

from text_generation_server.launcher.addresses import IpAddress
from text_generation_server.launcher.multinode.channel import Channel
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.system.errors import StartupError

_SILENT_SECONDS = 10
# Linux has them all.
_KEEP_ALIVE = {
    "TCP_KEEPIDLE": 1,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": _SILENT_SECONDS - 1,
    "TCP_USER_TIMEOUT": _SILENT_SECONDS * 1000,
}


class Link:
    def __init__(self, channel: Channel) -> None:
        connection = channel.connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        self._channel = channel
        self.own_address: IpAddress = ip_address(connection.getsockname()[0])
        self.peer_address: IpAddress = ip_address(connection.getpeername()[0])
        # All that has come since `watch`.
        self.heard: dict[str, Any] = {}

    def send(self, **message: object) -> None:
        # If the link is lost, whoever reads from it will say so.
        with suppress(OSError):
            self._channel.send(json.dumps(message).encode())

    def watch(self, peer: str, supervisor: Supervisor) -> None:
        """From now on, what happens to the peer happens to `supervisor`."""
        Thread(target=self._listen, args=(peer, supervisor), daemon=True).start()

    def close(self) -> None:
        self._channel.close()

    def _listen(self, peer: str, supervisor: Supervisor) -> None:
        try:
            while "ended" not in self.heard:
                self.heard |= json.loads(self._channel.receive())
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
