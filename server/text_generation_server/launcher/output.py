"""Non-blocking standard output and error, so that a slow or absent log reader never stalls the launcher."""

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

_MAX_QUEUED_BYTES = 1 << 20
# At exit, the whole queue gets this long to be written.
_FLUSH_TIMEOUT_SECONDS = 1
# After that only its tail is kept, which says why the server stopped. The tail has a timeout of its own.
_TAIL_BYTES = 1 << 14
_TAIL_TIMEOUT_SECONDS = 2
_REPORT_INTERVAL_SECONDS = 10


def write_in_background() -> None:
    """Replaces sys.stdout and sys.stderr with background writers, until the process exits."""

    def report_drops(total: int) -> None:
        logger.warning("{dropped_lines} log lines have been dropped so far, as nobody read them", dropped_lines=total)

    for name in ("stdout", "stderr"):
        # The file is None if the process was started with that descriptor closed.
        file = getattr(sys, name)
        descriptor = file.fileno() if file else os.open(os.devnull, os.O_WRONLY)
        writer = BackgroundWriter(descriptor, report_drops)
        setattr(sys, name, writer)
        # Exit handlers run after an uncaught exception has been printed, so its traceback is written too.
        atexit.register(writer.finish)


class BackgroundWriter(io.TextIOBase):
    """A text file whose writes go to a bounded queue, which a thread empties. A full queue drops its oldest text.

    Once writing works again, `report_drops` is called with the total number of dropped lines.
    """

    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, descriptor: int, report_drops: Callable[[int], None]) -> None:
        self._descriptor = descriptor
        self._report_drops = report_drops
        self._changed = Condition()
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        # The writer is idle when the queue is empty and no write is under way.
        self._is_idle = True
        self._num_dropped = 0
        self._num_reported = 0
        self._next_report_time = 0.0
        Thread(target=self._write_forever, daemon=True).start()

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
                self._drop_oldest(_MAX_QUEUED_BYTES)
                self._changed.notify_all()
        return len(text)

    def finish(self) -> None:
        """Waits for the queue to be written, but only for a few seconds."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_idle, _FLUSH_TIMEOUT_SECONDS):
                self._drop_oldest(_TAIL_BYTES)
                self._changed.wait_for(lambda: self._is_idle, _TAIL_TIMEOUT_SECONDS)

    def _drop_oldest(self, max_bytes: int) -> None:
        """Shrinks the queue to `max_bytes`, but always keeps its newest text."""
        while self._queued_bytes > max_bytes and len(self._queue) > 1:
            self._num_dropped += self._pop_oldest().count(b"\n")

    def _pop_oldest(self) -> bytes:
        data = self._queue.popleft()
        self._queued_bytes -= len(data)
        return data

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._is_idle = not self._queue
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._queue)
                data = self._pop_oldest()
            try:
                _write_all(self._descriptor, data)
            except OSError:
                # Later lines are still tried: a disk may be cleared, or a named pipe opened again.
                with self._changed:
                    self._num_dropped += data.count(b"\n")
            else:
                self._report_drops_if_due()

    def _report_drops_if_due(self) -> None:
        # A reader that never catches up still hears of its losses, once in each interval.
        is_due = not self._queue or time.monotonic() >= self._next_report_time
        if is_due and self._num_dropped > self._num_reported:
            self._num_reported = self._num_dropped
            self._next_report_time = time.monotonic() + _REPORT_INTERVAL_SECONDS
            self._report_drops(self._num_reported)


def _write_all(descriptor: int, data: bytes) -> None:
    # This avoids a Python file, whose lock a stuck thread would still hold when the interpreter flushes it at exit.
    while data:
        try:
            num_written = os.write(descriptor, data)
        except BlockingIOError:
            # Another process that shares the descriptor has made it non-blocking.
            select.select([], [descriptor], [])
        else:
            data = data[num_written:]
