"""The control connection between the leader's launcher and a follower's. When either stops, so does the other.

Each message is a JSON object. There are no heartbeats: the kernel's TCP keep-alive notices a lost host.
"""

import json
import signal
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from ipaddress import ip_address
from threading import Thread
from typing import Any

from text_generation_server.launcher.addresses import IpAddress
from text_generation_server.launcher.multinode.channel import Channel
from text_generation_server.launcher.supervisor import Supervisor
from text_generation_server.system.errors import StartupError

# A peer that acknowledges nothing for this long is lost.
_PEER_TIMEOUT_SECONDS = 10
# Linux has all of these socket options. Other systems get those that they have.
_KEEP_ALIVE_OPTIONS = {
    "TCP_KEEPIDLE": 1,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": _PEER_TIMEOUT_SECONDS - 1,
    "TCP_USER_TIMEOUT": _PEER_TIMEOUT_SECONDS * 1000,
}


class PeerConnection:
    """The control connection to another host's launcher."""

    def __init__(self, channel: Channel) -> None:
        connection = channel.connection
        _enable_keep_alive(connection)
        self._channel = channel
        self.local_address: IpAddress = ip_address(connection.getsockname()[0])
        self.remote_address: IpAddress = ip_address(connection.getpeername()[0])
        # These two are empty until the peer has sent them. A leader sends the first, and a follower the second.
        self.run_id = ""
        self.shard_addresses: list[str] = []

    def send_join_request(self, node_rank: int, handshake_fields: Mapping[str, Any]) -> None:
        self._send(node_rank=node_rank, fields=handshake_fields)

    def send_run_id(self, run_id: str) -> None:
        self._send(run_id=run_id)

    def send_shard_addresses(self, addresses: Sequence[str]) -> None:
        self._send(shard_addresses=addresses)

    def send_drain(self) -> None:
        """Asks the leader to finish its running requests and stop, as SIGTERM does."""
        self._send(drain=True)

    def close(self, failure: str | None) -> None:
        """Tells the peer to stop: with `failure` as its error, or in good order if that is None."""
        self._send(exit=True, failure=failure)
        self._channel.close()

    def watch(self, peer_name: str, supervisor: Supervisor) -> None:
        """Starts a thread that receives the peer's messages, and passes its drain, exit or loss to `supervisor`."""
        Thread(target=self._receive_until_exit, args=(peer_name, supervisor), daemon=True).start()

    def _send(self, **message: object) -> None:
        # The receiving thread reports a lost connection.
        with suppress(OSError):
            self._channel.send(json.dumps(message).encode())

    def _receive_until_exit(self, peer_name: str, supervisor: Supervisor) -> None:
        while True:
            try:
                message = json.loads(self._channel.receive())
            except OSError as error:
                supervisor.report_failure(f"{peer_name} is lost: {error.strerror or error}.")
                return
            match message:
                case {"run_id": run_id}:
                    self.run_id = run_id
                case {"shard_addresses": addresses}:
                    self.shard_addresses = addresses
                case {"drain": True}:
                    supervisor.request_stop(signal.SIGTERM)
                case {"exit": True, "failure": failure}:
                    if failure:
                        supervisor.report_failure(f"{peer_name} reports: {failure}")
                    else:
                        supervisor.request_stop(signal.SIGINT)
                    return


@contextmanager
def notify_peers_on_exit(peers: Sequence[PeerConnection]) -> Iterator[None]:
    """When the block ends, closes each connection that is in `peers` by then, and tells the peer of any failure."""
    failure: str | None = "Its launcher failed."
    try:
        yield
    except KeyboardInterrupt:
        failure = None
        raise
    except StartupError as error:
        failure = str(error)
        raise
    finally:
        for peer in peers:
            peer.close(failure)


def _enable_keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
