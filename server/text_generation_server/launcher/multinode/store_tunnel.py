"""An authenticated tunnel from a follower to torch.distributed's TCPStore on the leader.

The store authenticates nobody, and whoever writes to it decides where the ranks connect. So rank 0 holds it on
loopback, and the other hosts' shards reach it through their launchers, over channels to --master-port.
"""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from threading import Thread

from text_generation_server.launcher.addresses import LOOPBACK, local_port
from text_generation_server.launcher.multinode.acceptor import PENDING_TIMEOUT_SECONDS, accept_connections
from text_generation_server.launcher.multinode.channel import MAX_MESSAGE_BYTES, Channel, open_channel
from text_generation_server.system.sockets import MASTER_FLAGS, bound_socket

# As a channel's first message, this asks the leader to connect the channel to the store.
STORE_REQUEST = b"store"
_RETRY_SECONDS = 0.1


@contextmanager
def tunnel_to_store(leader_address: tuple[str, int], secret: bytes) -> Iterator[int]:
    """Runs a follower's end of the tunnel. Yields a port on loopback that leads to the leader's store."""

    def forward(shard_connection: socket.socket, keep: Callable[[], None]) -> None:
        keep()
        # If the channel fails to open, the shard sees its connection close, and torch tries again.
        with shard_connection, closing(open_channel(leader_address, secret, PENDING_TIMEOUT_SECONDS)) as channel:
            channel.send(STORE_REQUEST)
            _copy_both_ways(shard_connection, channel)

    listener = bound_socket(str(LOOPBACK), None, MASTER_FLAGS)
    with accept_connections(listener, forward):
        yield local_port(listener)


def serve_store_tunnel(channel: Channel, store_port: int) -> None:
    """Runs the leader's end of one tunnelled connection, until either side closes it."""
    with closing(channel), _connect_to_store(store_port) as store_connection:
        _copy_both_ways(store_connection, channel)


def _connect_to_store(port: int) -> socket.socket:
    # Rank 0 may still be importing torch. If it dies instead, this launcher ends, and the loop with it.
    while True:
        with suppress(OSError):
            return socket.create_connection((str(LOOPBACK), port))
        time.sleep(_RETRY_SECONDS)


def _copy_both_ways(local: socket.socket, channel: Channel) -> None:
    """Copies bytes until one side closes. Each direction then shuts its destination down, which ends the other."""

    def copy_to_channel() -> None:
        with suppress(OSError):
            while data := local.recv(MAX_MESSAGE_BYTES):
                channel.send(data)
        with suppress(OSError):
            channel.connection.shutdown(socket.SHUT_RDWR)

    def copy_from_channel() -> None:
        with suppress(OSError):
            while True:
                local.sendall(channel.receive())
        with suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)

    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sender = Thread(target=copy_to_channel, daemon=True)
    sender.start()
    copy_from_channel()
    sender.join()
