"""Standard output and error that never make their writer wait, whatever their reader does."""

import atexit
import io
import os
import select
import sys
import time
from collections import deque
from collections.abc import Callable
from threading import Condition, Thread

from loguru import logger

_BACKLOG_BYTES = 1 << 20
# What is kept of a backlog that is still there at the exit: the end, which says why the server stopped.
_LAST_BYTES = 1 << 14
_SECONDS_FOR_BACKLOG = 1
_SECONDS_FOR_LAST_LINES = 2
_SECONDS_BETWEEN_REPORTS = 10


def write_in_background() -> None:
    """Replaces sys.stdout and sys.stderr until the process exits."""

    def report(total: int) -> None:
        logger.warning("{dropped_lines} log lines have been dropped so far, as nobody read them", dropped_lines=total)

    for name in ("stdout", "stderr"):
        # It is None if the process was started with that descriptor closed.
        stream = getattr(sys, name)
        writer = BackgroundWriter(stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY), report)
        setattr(sys, name, writer)
        # This runs after an uncaught exception has been printed.
        atexit.register(writer.finish)


class BackgroundWriter(io.TextIOBase):
    """Queues text for a thread that writes it. When the queue is full, the oldest text is dropped.

    `report` is given the total of dropped lines, once writing works again.
    """

    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, descriptor: int, report: Callable[[int], None]) -> None:
        self._descriptor, self._report = descriptor, report
        self._changed = Condition()
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._is_idle = True
        self._dropped = self._reported = 0
        self._next_report = 0.0
        Thread(target=self._run, daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        if data := text.encode(self.encoding, self.errors):
            with self._changed:
                self._queue.append(data)
                self._queued_bytes += len(data)
                self._is_idle = False
                self._trim(_BACKLOG_BYTES)
                self._changed.notify_all()
        return len(text)

    def finish(self) -> None:
        """Waits for the queue to be written, but only for a few seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_idle, _SECONDS_FOR_BACKLOG):
                self._trim(_LAST_BYTES)
                self._changed.wait_for(lambda: self._is_idle, _SECONDS_FOR_LAST_LINES)

    def _trim(self, limit: int) -> None:
        while self._queued_bytes > limit and len(self._queue) > 1:
            self._dropped += self._take().count(b"\n")

    def _take(self) -> bytes:
        data = self._queue.popleft()
        self._queued_bytes -= len(data)
        return data

    def _run(self) -> None:
        while True:
            with self._changed:
                self._is_idle = not self._queue
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                data = self._take()
            try:
                _write_all(self._descriptor, data)
            except OSError:
                # Later lines are still tried: a disk may be cleared, or a named pipe opened again.
                with self._changed:
                    self._dropped += data.count(b"\n")
            else:
                self._report_drops()

    def _report_drops(self) -> None:
        # A reader that never catches up still hears of its losses now and then.
        if self._dropped > self._reported and (not self._queue or time.monotonic() >= self._next_report):
            self._reported, self._next_report = self._dropped, time.monotonic() + _SECONDS_BETWEEN_REPORTS
            self._report(self._reported)


def _write_all(descriptor: int, data: bytes) -> None:
    # Not through a Python file, whose lock a stuck thread would still hold when the interpreter flushes it at exit.
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            # Whoever shares the descriptor has made it non-blocking.
            select.select([], [descriptor], [])
