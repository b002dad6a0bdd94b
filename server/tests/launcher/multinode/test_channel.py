"""The handshake between hosts, and what strangers at their port can do."""

import contextlib
import socket
from queue import SimpleQueue

import pytest

from serving import TIMEOUT
from text_generation_server.launcher.multinode.acceptor import MAX_PENDING, accepting
from text_generation_server.launcher.multinode.channel import WrongSecretError, answer, connect
from text_generation_server.system.sockets import MASTER_FLAGS, bound_socket


@pytest.fixture
def host():
    """Its address, and the channels that it has accepted."""
    channels, bound = SimpleQueue(), bound_socket("127.0.0.1", None, MASTER_FLAGS)
    with accepting(bound, lambda connection, keep: channels.put(answer(connection, b"secret", keep))):
        yield bound.getsockname(), channels


def test_only_the_same_secret_opens_a_channel_however_many_strangers_wait(host):
    address, channels = host
    with contextlib.ExitStack() as stack:
        for _ in range(MAX_PENDING + 20):
            stack.enter_context(socket.create_connection(address))
        with pytest.raises(WrongSecretError):
            connect(address, b"guess", TIMEOUT)
        ours = stack.enter_context(contextlib.closing(connect(address, b"secret", TIMEOUT)))
        theirs = stack.enter_context(contextlib.closing(channels.get(timeout=TIMEOUT)))
        ours.send(b"there")
        theirs.send(b"back")
        assert (theirs.receive(), ours.receive(), channels.empty()) == (b"there", b"back", True)


def test_a_message_cannot_be_replayed(host):
    address, channels = host
    with (
        contextlib.closing(connect(address, b"secret", TIMEOUT)) as ours,
        contextlib.closing(channels.get(timeout=TIMEOUT)) as theirs,
    ):
        ours.send(b"drain")
        recorded = theirs.connection.recv(1000, socket.MSG_PEEK)
        assert theirs.receive() == b"drain"
        ours.connection.sendall(recorded)
        with pytest.raises(ConnectionError, match="altered"):
            theirs.receive()
