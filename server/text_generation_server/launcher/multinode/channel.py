"""An authenticated message channel between two hosts that share --master-secret.

Each side sends a random challenge, and then an HMAC of both challenges. The client proves itself first, so a stranger
who connects learns nothing to test guesses against. Every later message is signed too, so that someone who relays the
proofs cannot take the connection over. Nothing is encrypted.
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
_CLIENT_HELLO = b"benthic client 2"
_SERVER_HELLO = b"benthic server 2"
_CHALLENGE_BYTES = 32
_HMAC_BYTES = 32
_LENGTH_BYTES = 4
_COUNTER_BYTES = 8
# The server sends this in place of its proof if the client's proof is wrong.
_REFUSAL = bytes(_HMAC_BYTES)


class WrongSecretError(ConnectionError):
    """The error for a peer that follows the protocol, but has another secret."""


class Channel:
    """An authenticated connection. On the wire, each message is its length, its bytes and its HMAC."""

    def __init__(self, connection: socket.socket, send_key: bytes, receive_key: bytes) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self._send_key = send_key
        self._receive_key = receive_key
        self._send_counter = itertools.count()
        self._receive_counter = itertools.count()
        self._send_lock = Lock()

    def send(self, message: bytes) -> None:
        with self._send_lock:
            signature = _sign_message(self._send_key, next(self._send_counter), message)
            self.connection.sendall(len(message).to_bytes(_LENGTH_BYTES) + message + signature)

    def receive(self) -> bytes:
        """Returns the peer's next message. Raises OSError if the connection ends, or if anything else arrives."""
        length = int.from_bytes(read_exactly(self.connection, _LENGTH_BYTES))
        if length <= MAX_MESSAGE_BYTES:
            message = read_exactly(self.connection, length)
            signature = read_exactly(self.connection, _HMAC_BYTES)
            if hmac.compare_digest(signature, _sign_message(self._receive_key, next(self._receive_counter), message)):
                return message
        raise ConnectionError("a message was altered on its way")

    def close(self) -> None:
        with suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)
        self.connection.close()


def open_channel(address: tuple[str, int], secret: bytes, timeout: float) -> Channel:
    """Connects and authenticates as the client. `timeout` applies to each wait until the channel is open."""
    connection = socket.create_connection(address, timeout)
    try:
        client_challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        connection.sendall(_CLIENT_HELLO + client_challenge)
        server_challenge = _read_challenge(connection, _SERVER_HELLO)
        session_key = sign(secret, client_challenge + server_challenge)
        connection.sendall(sign(session_key, b"client proof"))
        server_proof = read_exactly(connection, _HMAC_BYTES)
        if server_proof == _REFUSAL:
            raise WrongSecretError
        if not hmac.compare_digest(server_proof, sign(session_key, b"server proof")):
            raise ConnectionError("what answers there does not know the secret")
        connection.settimeout(None)
        return Channel(connection, sign(session_key, b"client key"), sign(session_key, b"server key"))
    except OSError:
        connection.close()
        raise


def accept_channel(connection: socket.socket, secret: bytes, on_authenticated: Callable[[], None]) -> Channel:
    """Authenticates as the server. Calls `on_authenticated` once the client has proved itself, before telling it so."""
    client_challenge = _read_challenge(connection, _CLIENT_HELLO)
    server_challenge = secrets.token_bytes(_CHALLENGE_BYTES)
    connection.sendall(_SERVER_HELLO + server_challenge)
    session_key = sign(secret, client_challenge + server_challenge)
    client_proof = read_exactly(connection, _HMAC_BYTES)
    if not hmac.compare_digest(client_proof, sign(session_key, b"client proof")):
        connection.sendall(_REFUSAL)
        raise WrongSecretError("it has another --master-secret")
    on_authenticated()
    connection.sendall(sign(session_key, b"server proof"))
    return Channel(connection, sign(session_key, b"server key"), sign(session_key, b"client key"))


def sign(key: bytes, message: bytes) -> bytes:
    return hmac.digest(key, message, "sha256")


def _sign_message(key: bytes, counter: int, message: bytes) -> bytes:
    # The signature covers the message's number, so no message can be replayed, dropped or reordered.
    return sign(key, counter.to_bytes(_COUNTER_BYTES) + message)


def _read_challenge(connection: socket.socket, expected_hello: bytes) -> bytes:
    if read_exactly(connection, len(expected_hello)) != expected_hello:
        raise ConnectionError("the other end is not a launcher of this version")
    return read_exactly(connection, _CHALLENGE_BYTES)
