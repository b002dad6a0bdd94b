"""The health routes of a host that has no router, so that one pod template suits every host."""

import socket
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from pathlib import Path

from text_generation_server.launcher.addresses import IpAddress
from text_generation_server.launcher.multinode.acceptor import accepting
from text_generation_server.system.errors import StartupError
from text_generation_server.system.sockets import HTTP_FLAGS, bound_socket

_ROUTES = (b"/health", b"/health/live", b"/health/ready", b"/ping")
_MAX_LINE_BYTES = 8192


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if certificate is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        # With no password given, OpenSSL would ask the terminal for an encrypted key's.
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise StartupError(f"Cannot serve HTTPS with --tls-cert {certificate} and --tls-key {key}: {error}") from None
    return context


def answering_probes(host: IpAddress, port: int, tls: ssl.SSLContext | None) -> AbstractContextManager[None]:
    """Always healthy: node 0's router watches the shards here, and its verdict ends this launcher too."""

    def handle(connection: socket.socket, _keep: Callable[[], None]) -> None:
        if tls is None:
            _answer(connection)
            return
        # Wrapping takes a socket's descriptor away, and the acceptor needs one to enforce its deadline.
        with tls.wrap_socket(connection.dup(), server_side=True) as secured:
            _answer(secured)

    return accepting(bound_socket(str(host), port, HTTP_FLAGS), handle)


def _answer(connection: socket.socket) -> None:
    # Not http.server, which would hold megabytes of headers for each connection.
    with connection.makefile("rb") as request:
        _, _, target = request.readline(_MAX_LINE_BYTES).partition(b" ")
        while request.readline(_MAX_LINE_BYTES).strip():
            pass
    path = target.partition(b" ")[0].partition(b"?")[0]
    status = HTTPStatus.OK if path in _ROUTES else HTTPStatus.NOT_FOUND
    connection.sendall(f"HTTP/1.1 {status} {status.phrase}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())
