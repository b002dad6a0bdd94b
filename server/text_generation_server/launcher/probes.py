"""The health routes of a host that has no router, so that one pod template suits every host."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from threading import Thread

from text_generation_server.launcher.addresses import IpAddress
from text_generation_server.sockets import HTTP_FLAGS, bound_socket

_ROUTES = ("/health", "/health/live", "/health/ready", "/ping")
_POLL_SECONDS = 0.1


@contextmanager
def answering_probes(host: IpAddress, port: int) -> Iterator[None]:
    """Always healthy: node 0's router watches the shards here, and its verdict ends this launcher too."""
    with _Server(bound_socket(str(host), port, HTTP_FLAGS)) as server:
        Thread(target=server.serve_forever, args=[_POLL_SECONDS], daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, bound: socket.socket) -> None:
        super().__init__(bound.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = bound
        self.server_activate()

    def handle_error(self, *_: object) -> None:
        """A prober that hangs up is no news."""


class _Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self) -> None:
        self.send_response(HTTPStatus.OK if self.path.partition("?")[0] in _ROUTES else HTTPStatus.NOT_FOUND)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Nor is each probe."""
