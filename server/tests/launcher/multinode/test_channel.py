"""The authenticated channel between hosts, and what strangers at their port can do."""

import contextlib
import socket
from queue import SimpleQueue

import pytest

from serving import TIMEOUT
from text_generation_server.launcher.multinode.acceptor import MAX_PENDING, accept_connections
from text_generation_server.launcher.multinode.channel import WrongSecretError, accept_channel, open_channel
from text_generation_server.system.sockets import MASTER_FLAGS, bound_socket


@pytest.fixture
def listener():
    """A listening server's address, and the queue of the channels that it has accepted."""
    channels = SimpleQueue()
    bound = bound_socket("127.0.0.1", None, MASTER_FLAGS)
    with accept_connections(bound, lambda connection, keep: channels.put(accept_channel(connection, b"secret", keep))):
        yield bound.getsockname(), channels


def test_only_the_same_secret_opens_a_channel_however_many_strangers_wait(listener):
    address, channels = listener
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_PENDING + 20):
            stack.enter_context(socket.create_connection(address))
        with pytest.raises(WrongSecretError):
            open_channel(address, b"guess", TIMEOUT)
        client = stack.enter_context(contextlib.closing(open_channel(address, b"secret", TIMEOUT)))
        server = stack.enter_context(contextlib.closing(channels.get(timeout=TIMEOUT)))
        client.send(b"there")
        server.send(b"back")
        assert (server.receive(), client.receive(), channels.empty()) == (b"there", b"back", True)


def test_a_message_cannot_be_replayed(listener):
    address, channels = listener
    with (
        contextlib.closing(open_channel(address, b"secret", TIMEOUT)) as client,
        contextlib.closing(channels.get(timeout=TIMEOUT)) as server,
    ):
        client.send(b"drain")
        recorded = server.connection.recv(1000, socket.MSG_PEEK)
        assert server.receive() == b"drain"
        client.connection.sendall(recorded)
        with pytest.raises(ConnectionError, match="altered"):
            server.receive()
