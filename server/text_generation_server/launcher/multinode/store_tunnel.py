"""Carries torch.distributed's store between hosts.

The store authenticates nobody, and whoever writes to it decides where the ranks connect. So rank 0 holds it on
loopback, and the other hosts' shards reach it through their launchers, over channels to --master-port.
"""

import socket
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from threading import Thread

from text_generation_server.launcher.addresses import LOOPBACK
from text_generation_server.launcher.multinode.acceptor import PENDING_SECONDS, accepting
from text_generation_server.launcher.multinode.channel import MAX_MESSAGE_BYTES, Channel, connect
from text_generation_server.system.sockets import MASTER_FLAGS, bound_socket

# The first message of a channel that is for the store.
STORE_REQUEST = b"store"
_SECONDS_BETWEEN_TRIES = 0.1


@contextmanager
def tunnel_to_store(master: tuple[str, int], secret: bytes) -> Iterator[int]:
    """A port on loopback that leads to node 0's store."""

    def forward(shard: socket.socket, keep: Callable[[], None]) -> None:
        keep()
        # If this fails, the shard sees its connection close, and torch tries again.
        with shard, closing(connect(master, secret, PENDING_SECONDS)) as channel:
            channel.send(STORE_REQUEST)
            _copy_both_ways(shard, channel)

    bound = bound_socket(str(LOOPBACK), None, MASTER_FLAGS)
    with accepting(bound, forward):
        yield bound.getsockname()[1]


def serve_store(channel: Channel, port: int) -> None:
    """Node 0's end of one tunnel. It returns when either side closes."""
    with closing(channel), _reach_store(port) as store:
        _copy_both_ways(store, channel)


def _reach_store(port: int) -> socket.socket:
    # Rank 0 may still be importing torch. If it dies instead, this launcher ends.
    while True:
        with suppress(OSError):
            return socket.create_connection((str(LOOPBACK), port))
        time.sleep(_SECONDS_BETWEEN_TRIES)


def _copy_both_ways(local: socket.socket, channel: Channel) -> None:
    def copy_out() -> None:
        with suppress(OSError):
            while data := local.recv(MAX_MESSAGE_BYTES):
                channel.send(data)
        with suppress(OSError):
            channel.connection.shutdown(socket.SHUT_RDWR)

    local.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    outwards = Thread(target=copy_out, daemon=True)
    outwards.start()
    with suppress(OSError):
        while True:
            local.sendall(channel.receive())
    with suppress(OSError):
        local.shutdown(socket.SHUT_RDWR)
    outwards.join()
