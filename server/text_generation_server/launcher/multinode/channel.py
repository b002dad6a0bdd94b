"""A connection between two hosts that have proved to each other that they know --master-secret.

Each side sends a random challenge, and then an HMAC of both challenges. The client proves itself first, so a stranger
who connects learns nothing to test guesses against. Every later message is signed too, so that someone who relays the
handshake cannot take the connection over. Nothing is encrypted.
"""

import hmac
import itertools
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from threading import Lock

from text_generation_server.system.sockets import read_exactly

MAX_MESSAGE_BYTES = 1 << 16
_CLIENT_HELLO = b"benthic client 1"
_SERVER_HELLO = b"benthic server 1"
_CHALLENGE_BYTES = 32
_HMAC_BYTES = 32
_LENGTH_BYTES = 4
# Sent in place of the server's proof.
_REFUSAL = bytes(_HMAC_BYTES)


class WrongSecretError(ConnectionError):
    """The peer follows the handshake, but has another secret."""


class Channel:
    def __init__(self, connection: socket.socket, sending_key: bytes, receiving_key: bytes) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._sending_key, self._receiving_key = sending_key, receiving_key
        # A message's number is signed with it, so none can be replayed, dropped or reordered.
        self._sent, self._received = itertools.count(), itertools.count()
        self._sending = Lock()

    def send(self, message: bytes) -> None:
        with self._sending:
            signature = sign(self._sending_key, next(self._sent).to_bytes(8) + message)
            self.connection.sendall(len(message).to_bytes(_LENGTH_BYTES) + message + signature)

    def receive(self) -> bytes:
        """Raises OSError if the connection ends, or if what comes is not the peer's next message."""
        length = int.from_bytes(read_exactly(self.connection, _LENGTH_BYTES))
        if length <= MAX_MESSAGE_BYTES:
            message, signature = read_exactly(self.connection, length), read_exactly(self.connection, _HMAC_BYTES)
            if hmac.compare_digest(signature, sign(self._receiving_key, next(self._received).to_bytes(8) + message)):
                return message
        raise ConnectionError("a message was altered on its way")

    def close(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()


def connect(address: tuple[str, int], secret: bytes, timeout: float) -> Channel:
    """The client's side of the handshake. `timeout` is for each wait within it."""
    connection = socket.create_connection(address, timeout)
    try:
        ours = secrets.token_bytes(_CHALLENGE_BYTES)
        connection.sendall(_CLIENT_HELLO + ours)
        session = sign(secret, ours + _read_challenge(connection, _SERVER_HELLO))
        connection.sendall(sign(session, b"client proof"))
        proof = read_exactly(connection, _HMAC_BYTES)
        if proof == _REFUSAL:
            raise WrongSecretError
        if not hmac.compare_digest(proof, sign(session, b"server proof")):
            raise ConnectionError("what answers there does not know the secret")
        connection.settimeout(None)
        return Channel(connection, sign(session, b"client key"), sign(session, b"server key"))
    except OSError:
        connection.close()
        raise


def answer(connection: socket.socket, secret: bytes, on_proof: Callable[[], None]) -> Channel:
    """The server's side. `on_proof` is called once the client has proved itself, and before it is told so."""
    theirs, ours = _read_challenge(connection, _CLIENT_HELLO), secrets.token_bytes(_CHALLENGE_BYTES)
    connection.sendall(_SERVER_HELLO + ours)
    session = sign(secret, theirs + ours)
    if not hmac.compare_digest(read_exactly(connection, _HMAC_BYTES), sign(session, b"client proof")):
        connection.sendall(_REFUSAL)
        raise WrongSecretError("it has another --master-secret")
    on_proof()
    connection.sendall(sign(session, b"server proof"))
    return Channel(connection, sign(session, b"server key"), sign(session, b"client key"))


def sign(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def _read_challenge(connection: socket.socket, hello: bytes) -> bytes:
    if read_exactly(connection, len(hello)) != hello:
        raise ConnectionError("the other end is not a launcher of this version")
    return read_exactly(connection, _CHALLENGE_BYTES)
