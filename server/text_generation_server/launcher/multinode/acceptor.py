"""A threaded TCP accept loop for untrusted peers. No number of slow or silent peers can keep out a responsive one.

A connection is pending until its handler ends or keeps it. Pending connections are limited in number and in time.
"""

import math
import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Lock, Thread
from typing import NamedTuple

# This is well below the usual limit on open files.
MAX_PENDING = 128
PENDING_TIMEOUT_SECONDS = 10
_POLL_SECONDS = 0.1

# A handler runs on a thread of its own, and gets a connection and a `keep` function. The connection is closed when the
# handler ends, unless it has called `keep`, which lifts the deadline and makes the handler the connection's owner.
Handler = Callable[[socket.socket, Callable[[], None]], None]


@contextmanager
def accept_connections(listener: socket.socket, handler: Handler) -> Iterator[None]:
    """Listens on a bound socket during the block, and closes it afterwards."""
    with listener:
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        stop = Event()
        thread = Thread(target=_Acceptor(handler).run, args=(listener, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class _Pending(NamedTuple):
    remote_host: str
    deadline: float


class _Acceptor:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        # The oldest connection is the first.
        self._pending: dict[socket.socket, _Pending] = {}
        self._lock = Lock()

    def run(self, listener: socket.socket, stop: Event) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while not stop.is_set():
                if selector.select(_POLL_SECONDS):
                    self._accept(listener)
                self._disconnect_expired(now=time.monotonic())
        self._disconnect_expired(now=math.inf)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, (remote_host, *_) = listener.accept()
        except OSError:
            # The peer has left already, or this process is out of files for the moment.
            time.sleep(_POLL_SECONDS)
            return
        connection.setblocking(True)
        with self._lock:
            if len(self._pending) >= MAX_PENDING:
                # The host that holds the most connections loses the oldest of them.
                counts = Counter(pending.remote_host for pending in self._pending.values())
                victim = max(self._pending, key=lambda other: counts[self._pending[other].remote_host])
                self._disconnect(victim)
            self._pending[connection] = _Pending(remote_host, time.monotonic() + PENDING_TIMEOUT_SECONDS)
        Thread(target=self._handle, args=[connection], daemon=True).start()

    def _handle(self, connection: socket.socket) -> None:
        kept = Event()
        try:
            with suppress(OSError):
                self._handler(connection, partial(self._keep, connection, kept))
        finally:
            if not kept.is_set():
                with self._lock:
                    self._pending.pop(connection, None)
                connection.close()

    def _keep(self, connection: socket.socket, kept: Event) -> None:
        with self._lock:
            if self._pending.pop(connection, None) is None:
                raise ConnectionAbortedError("the connection was too slow")
        kept.set()

    def _disconnect_expired(self, now: float) -> None:
        with self._lock:
            expired = [connection for connection, pending in self._pending.items() if pending.deadline <= now]
            for connection in expired:
                self._disconnect(connection)

    def _disconnect(self, connection: socket.socket) -> None:
        """Shuts the connection down, which wakes its handler, whose thread closes it. The caller holds the lock."""
        del self._pending[connection]
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
