"""Reusable buffers for large reads. Fresh memory would cost each read a page fault for each page."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

_HUGE_PAGE_BYTES = 2 << 20
# Only a vocabulary's matrices and a few others are larger, and they are read once.
_MAX_REUSED_BYTES = 64 << 20


def buffer_bytes(size: int) -> int:
    """Returns the memory that a buffer of `size` bytes takes. A large one takes whole huge pages."""
    return size + -size % (_HUGE_PAGE_BYTES if 2 * size > _HUGE_PAGE_BYTES else mmap.PAGESIZE)


class ReadBuffers:
    """A pool of page-aligned buffers. It never has more of them than were once in use together."""

    def __init__(self) -> None:
        # A deque needs no lock, which a finaliser could not safely take.
        self._idle: deque[mmap.mmap] = deque()

    def take(self, size: int) -> memoryview:
        """Returns a buffer, which goes back to the pool when the last tensor that views it is freed."""
        memory = None
        with suppress(IndexError):
            memory = self._idle.pop() if size <= _MAX_REUSED_BYTES else None
        if memory is None or len(memory) < size:
            memory = mmap.mmap(-1, buffer_bytes(size), mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        buffer = memoryview(memory)[:size]
        if size <= _MAX_REUSED_BYTES:
            weakref.finalize(buffer, self._idle.append, memory)
        return buffer

    def clear(self) -> None:
        self._idle.clear()
