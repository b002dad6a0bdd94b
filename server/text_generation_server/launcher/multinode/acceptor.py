"""Accepting connections from anyone, so that no number of slow or silent peers can keep out a prompt one."""

import selectors
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from threading import Event, Lock, Thread
from typing import NamedTuple

# Well below the usual limit on open files.
MAX_PENDING = 128
PENDING_SECONDS = 10
_POLL_SECONDS = 0.1

# Runs on a thread of its own, with a connection and a `keep` function. The connection is closed when the handler
# ends, unless it has called `keep`, which lifts the deadline and makes the connection its own.
Handler = Callable[[socket.socket, Callable[[], None]], None]


@contextmanager
def accepting(bound: socket.socket, handler: Handler) -> Iterator[None]:
    """Listens on `bound` during the block, and closes it afterwards."""
    with bound:
        bound.listen(socket.SOMAXCONN)
        bound.setblocking(False)
        stop = Event()
        thread = Thread(target=_Acceptor(handler).run, args=(bound, stop), daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


class _Pending(NamedTuple):
    peer: str
    deadline: float


class _Acceptor:
    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        # Oldest first.
        self._pending: dict[socket.socket, _Pending] = {}
        self._lock = Lock()

    def run(self, listener: socket.socket, stop: Event) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(listener, selectors.EVENT_READ)
            while not stop.is_set():
                if selector.select(_POLL_SECONDS):
                    self._accept(listener)
                self._cut_overdue(time.monotonic())
        self._cut_overdue(time.monotonic() + PENDING_SECONDS)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, (peer, *_) = listener.accept()
        except OSError:
            # The peer has left already, or this process is out of files for the moment.
            time.sleep(_POLL_SECONDS)
            return
        connection.setblocking(True)
        with self._lock:
            if len(self._pending) >= MAX_PENDING:
                # Whoever holds the most connections loses the oldest of them.
                counts = Counter(pending.peer for pending in self._pending.values())
                self._cut(max(self._pending, key=lambda other: counts[self._pending[other].peer]))
            self._pending[connection] = _Pending(peer, time.monotonic() + PENDING_SECONDS)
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

    def _cut_overdue(self, now: float) -> None:
        with self._lock:
            for connection in [other for other, pending in self._pending.items() if pending.deadline <= now]:
                self._cut(connection)

    def _cut(self, connection: socket.socket) -> None:
        """Wakes the connection's handler, whose thread then closes it. The caller holds the lock."""
        del self._pending[connection]
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
