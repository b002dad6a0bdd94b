"""Following a load through the checkpoint: reporting its progress, and keeping the disk ahead of it."""

import threading
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Self

# The kernel is asked to read this far ahead of the load.
_READ_AHEAD_BYTES = 128 << 20
_READ_AHEAD_STEP_BYTES = 4 << 20

# Is told how many bytes have been read, and how many there are to read.
ProgressCallback = Callable[[int, int], None]
# Starts to read a tensor's bytes into the page cache, given its name, the first byte and the number of bytes.
ReadAhead = Callable[[str, int, int], None]


class LoadProgress:
    """The progress of a load. While it is entered, a thread has the disk read what the load will need next."""

    def __init__(self, sizes: Mapping[str, int], on_progress: ProgressCallback, read_ahead: ReadAhead) -> None:
        """`sizes` has the bytes of each tensor that will be read, in the order in which they will be."""
        self._sizes = sizes
        self._total_bytes = sum(sizes.values())
        self._done_bytes = 0
        self._on_progress = on_progress
        self._read_ahead = read_ahead
        self._has_ended = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._keep_ahead, name="read-ahead")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._changed:
            self._has_ended = True
            self._changed.notify()
        self._thread.join()

    def advance(self, name: str) -> None:
        """Counts a tensor as read. Any thread may call it."""
        if name in self._sizes:
            with self._changed:
                self._done_bytes += self._sizes[name]
                self._changed.notify()
                self._on_progress(self._done_bytes, self._total_bytes)

    def _keep_ahead(self) -> None:
        position = 0
        for name, size in self._sizes.items():
            for start in range(0, size, _READ_AHEAD_STEP_BYTES):
                with self._changed:
                    while not self._has_ended and position + start > self._done_bytes + _READ_AHEAD_BYTES:
                        self._changed.wait()
                    if self._has_ended:
                        return
                if position + size > self._done_bytes:
                    self._read_ahead(name, start, min(_READ_AHEAD_STEP_BYTES, size - start))
            position += size
