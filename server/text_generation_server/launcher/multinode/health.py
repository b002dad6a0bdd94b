"""The health routes of a follower, which has no router. With them, one pod template suits every host."""

import socket
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from pathlib import Path

from text_generation_server.launcher.addresses import IpAddress
from text_generation_server.launcher.multinode.acceptor import accept_connections
from text_generation_server.system.errors import StartupError
from text_generation_server.system.sockets import HTTP_FLAGS, bound_socket

_ROUTES = (b"/health", b"/health/live", b"/health/ready", b"/ping")
_MAX_LINE_BYTES = 8192


def load_tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Returns a server's TLS context, or None if there is no certificate."""
    if certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would prompt at the terminal for that of an encrypted key.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise StartupError(f"Cannot serve HTTPS with --tls-cert {certificate} and --tls-key {key}: {error}") from None
    return context


def serve_health_probes(host: IpAddress, port: int, tls: ssl.SSLContext | None) -> AbstractContextManager[None]:
    """Answers every health probe with 200 during the block.

    The leader's router watches this host's shards, and a failure that it finds ends this launcher too.
    """

    def handle(connection: socket.socket, _keep: Callable[[], None]) -> None:
        if tls is None:
            _answer_probe(connection)
            return
        # Wrapping takes a socket's descriptor away, and the acceptor needs one to enforce its deadline.
        with tls.wrap_socket(connection.dup(), server_side=True) as tls_connection:
            _answer_probe(tls_connection)

    return accept_connections(bound_socket(str(host), port, HTTP_FLAGS), handle)


def _answer_probe(connection: socket.socket) -> None:
    # This reads the request by hand, because http.server would hold megabytes of headers for each connection.
    with connection.makefile("rb") as request:
        request_line = request.readline(_MAX_LINE_BYTES)
        # The headers end at a blank line.
        while request.readline(_MAX_LINE_BYTES).strip():
            pass
    _method, _, after_method = request_line.partition(b" ")
    target, _, _version = after_method.partition(b" ")
    path, _, _query = target.partition(b"?")
    status = HTTPStatus.OK if path in _ROUTES else HTTPStatus.NOT_FOUND
    connection.sendall(f"HTTP/1.1 {status} {status.phrase}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
