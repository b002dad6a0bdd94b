"""Reading bytes from weights files, from any thread, with a check that the files have not changed.

Reads are system calls and not loads from a memory map. So a file that is cut, or a network volume that is lost, gives
an error and not SIGBUS, and nothing that has been read can change afterwards.
"""

import errno
import math
import os
import resource
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from text_generation_server.system.errors import CheckpointChangedError, StartupError
from text_generation_server.weights.read_buffers import ReadBuffers

# Direct I/O needs its offsets, lengths and addresses to be multiples of the disk's block size, which divides this.
_DIRECT_ALIGNMENT = 4096
# Shorter reads go through the page cache, into ordinary memory.
_MIN_LARGE_READ = 256 << 10
_MIN_BYTES_PER_THREAD = 8 << 20
_MAX_DESCRIPTORS = 10_240
# Linux reads ahead no more than the disk's largest request for one hint, which is seldom below this.
_HINT_BYTES = 512 << 10


class WeightsFiles:
    """The open files of a checkpoint. A file that is deleted or replaced later is still read as it was."""

    def __init__(self) -> None:
        # The bytes that have been read since `end_load`.
        self.read_bytes = 0
        # Direct I/O saves a copy, and the kernel's work to fill and evict pages that would never be read again.
        self.bypasses_page_cache = False
        self._files: dict[Path, _OpenFile] = {}
        self._buffers = ReadBuffers()
        self._lock = threading.Lock()

    def open(self, paths: Iterable[Path]) -> None:
        """Opens files now, which would otherwise happen when each is first read."""
        # A checkpoint may have hundreds of files, and the usual soft limit is 1,024 descriptors, or 256 on macOS.
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _MAX_DESCRIPTORS if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _MAX_DESCRIPTORS)
        if 0 <= soft_limit < wanted:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
        for path in paths:
            self._file(path)

    def read(self, path: Path, offset: int, size: int, dtype: torch.dtype = torch.uint8) -> Tensor:
        """Returns `size` bytes as a vector of `dtype`."""
        if size == 0:
            return torch.empty(0, dtype=dtype)
        file = self._file(path)
        skipped = 0
        if size < _MIN_LARGE_READ:
            buffer = memoryview(bytearray(size))
            file.read_into(buffer, offset)
        elif self.bypasses_page_cache and file.allows_direct_io and offset % dtype.itemsize == 0:
            skipped = offset % _DIRECT_ALIGNMENT
            buffer = self._buffers.take(skipped + size + -(skipped + size) % _DIRECT_ALIGNMENT)
            file.read_into(buffer, offset - skipped, min_size=skipped + size, is_direct=True)
        else:
            buffer = self._buffers.take(size)
            _read_in_parallel(file, buffer, offset)
        self._finish(file, size)
        return torch.frombuffer(buffer, dtype=dtype, count=size // dtype.itemsize, offset=skipped)

    def read_scattered(self, path: Path, offsets: list[int], size: int) -> Tensor:
        """Returns `size` bytes from each of `offsets`, as uint8 [offsets, size]."""
        file = self._file(path)
        # The hints put all the reads in the disk's queue at once.
        for offset in offsets:
            file.hint(offset, size)
        pieces = torch.empty(len(offsets), size, dtype=torch.uint8)
        buffer = pieces.view(-1).numpy().data
        for index, offset in enumerate(offsets):
            file.read_into(buffer[index * size : (index + 1) * size], offset)
        self._finish(file, pieces.numel())
        return pieces

    def read_ahead(self, path: Path, offset: int, size: int) -> None:
        """Has the kernel start to read some bytes into the page cache, if reads will use it."""
        file = self._file(path)
        if self.bypasses_page_cache and file.allows_direct_io:
            return
        for start in range(offset, offset + size, _HINT_BYTES):
            file.hint(start, min(_HINT_BYTES, offset + size - start))

    def end_load(self) -> None:
        """Frees the load's buffers, and starts to count the bytes that are read while serving."""
        self._buffers.clear()
        self.read_bytes = 0

    def _file(self, path: Path) -> "_OpenFile":
        with self._lock:
            if path not in self._files:
                self._files[path] = _OpenFile(path)
            return self._files[path]

    def _finish(self, file: "_OpenFile", size: int) -> None:
        # A writer changes a file's times before its bytes, so a check after the read covers all that was read.
        file.check_unchanged()
        with self._lock:
            self.read_bytes += size


def _read_in_parallel(file: "_OpenFile", buffer: memoryview, offset: int) -> None:
    """Shares a long read among torch's number of threads, since its copying and page faults are work for the CPU."""
    num_threads = min(torch.get_num_threads(), len(buffer) // _MIN_BYTES_PER_THREAD)
    if num_threads < 2:
        file.read_into(buffer, offset)
        return
    size = math.ceil(len(buffer) / num_threads)
    with ThreadPoolExecutor(num_threads, "reader") as threads:
        starts = range(0, len(buffer), size)
        list(threads.map(lambda start: file.read_into(buffer[start : start + size], offset + start), starts))


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._descriptor = self._open(os.O_RDONLY)
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}") from None
        self._status = os.fstat(self._descriptor)
        self._was_at_path = True
        self._status_lock = threading.Lock()
        self._direct_descriptor = self._descriptor

    @cached_property
    def allows_direct_io(self) -> bool:
        # Some file systems have no direct I/O, and nor has macOS. The path may also be another file's by now.
        with suppress(OSError, AttributeError):
            descriptor = self._open(os.O_RDONLY | os.O_DIRECT)
            if os.path.sameopenfile(self._descriptor, descriptor):
                self._direct_descriptor = descriptor
                return True
        return False

    def read_into(self, buffer: memoryview, offset: int, min_size: int | None = None, is_direct: bool = False) -> None:
        """Fills `buffer`, or at least its first `min_size` bytes."""
        descriptor = self._direct_descriptor if is_direct else self._descriptor
        done = 0
        while done < (min_size or len(buffer)):
            try:
                count = os.preadv(descriptor, [buffer[done:]], offset + done)
            except OSError as error:
                if is_direct and error.errno == errno.EINVAL:
                    # The file system took the flag, but has rules for it that this read does not meet.
                    self.allows_direct_io = False
                    self.read_into(buffer, offset, min_size)
                    return
                raise CheckpointChangedError(f"{self._path} can no longer be read: {error.strerror}") from None
            if count == 0:
                raise CheckpointChangedError(f"{self._path} was cut off while it was in use: download or copy it again")
            done += count

    def hint(self, offset: int, size: int) -> None:
        with suppress(OSError, AttributeError):
            os.posix_fadvise(self._descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def check_unchanged(self) -> None:
        with self._status_lock:
            before = self._status
            try:
                now = os.fstat(self._descriptor)
            except OSError as error:
                raise CheckpointChangedError(f"{self._path} can no longer be read: {error.strerror}") from None
            if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                change = "cut off" if now.st_size < before.st_size else "changed"
                raise CheckpointChangedError(
                    f"{self._path} was {change} while it was in use. To update a model, write new files and rename them"
                )
            # A writer can put back the modification time, but not the change time.
            if now.st_ctime_ns != before.st_ctime_ns and not self._explains_change_time(before, now):
                raise CheckpointChangedError(
                    f"{self._path} was changed while it was in use, or only its attributes were set again, as by "
                    "chown or an SELinux relabel. The two cannot be told apart, so start the server again"
                )
            self._status = now

    def _explains_change_time(self, before: os.stat_result, now: os.stat_result) -> bool:
        """Tells whether the file has been linked, deleted, moved, or given another mode or owner."""
        was_at_path, self._was_at_path = self._was_at_path, False
        with suppress(OSError):
            self._was_at_path = os.path.samestat(now, self._path.stat())
        attributes = "st_nlink", "st_mode", "st_uid", "st_gid"
        return was_at_path != self._was_at_path or any(
            getattr(now, name) != getattr(before, name) for name in attributes
        )

    def _open(self, flags: int) -> int:
        descriptor = os.open(self._path, flags)
        weakref.finalize(self, os.close, descriptor)
        return descriptor
