"""One rank's block files, kept within a size. Any error of the disk costs at most a miss."""

import time
from collections.abc import Iterable
from threading import Lock

from torch import Tensor

from text_generation_server.shard.kv_connector.files import (
    BlockFile,
    BlockFiles,
    DamagedBlockError,
    FileStatus,
    Namespace,
    size_on_disk,
)
from text_generation_server.shard.kv_connector.folder import DISK_FULL_ERRORS
from text_generation_server.shard.kv_connector.index import LruIndex
from text_generation_server.shard.kv_connector.reports import Reporter
from text_generation_server.system.logs import ThrottledLog

_SECONDS_BETWEEN_WARNINGS = 60


class DiskStore:
    """The blocks on disk. `write` and `sync` are for one thread, and the other methods for any.

    The lock is never held during I/O, so `touch` and `discard` return at once even if the disk hangs.
    """

    def __init__(
        self,
        files: BlockFiles,
        namespace: Namespace,
        max_bytes: int,
        found: Iterable[tuple[BlockFile, FileStatus]],
        reporter: Reporter,
    ) -> None:
        """`found` may include other models' files, which count towards the size until they are evicted."""
        self._files = files
        self._namespace = namespace
        self._max_bytes = max_bytes
        self._reporter = reporter
        self._lock = Lock()
        self._index = LruIndex()
        # The files whose time or existence `sync` has yet to bring level with the index.
        self._dirty: set[BlockFile] = set()
        self._write_log = ThrottledLog(_SECONDS_BETWEEN_WARNINGS)
        self._read_log = ThrottledLog(_SECONDS_BETWEEN_WARNINGS)

        now = time.time_ns()
        for file, status in found:
            # A time in the future, from a clock that was wrong, would keep a file from ever being evicted.
            self._put(file, FileStatus(min(status.last_used, now), status.size))
        while self._index.total_bytes > max_bytes:
            self._evict_oldest(used_by=now)

    def touch(self, key: bytes, last_used: int) -> bool:
        """Marks a block as used, or returns false if it has no file."""
        file = BlockFile(self._namespace, key)
        with self._lock:
            status = self._index.get(file)
            if status and status.last_used < last_used:
                self._index.put(file, FileStatus(last_used, status.size))
                self._dirty.add(file)
        return status is not None

    def discard(self, key: bytes) -> None:
        file = BlockFile(self._namespace, key)
        with self._lock:
            if self._index.get(file):
                self._remove(file)
                self._dirty.add(file)

    def sync(self) -> None:
        """Applies `touch` and `discard` to the files."""
        with self._lock:
            dirty, self._dirty = self._dirty, set()
        for file in dirty:
            with self._lock:
                status = self._index.get(file)
            if status is None:
                self._files.delete(file)
                continue
            try:
                self._files.touch(file, status.last_used)
            except OSError:
                # Someone else has deleted it. Once it is forgotten, its next use writes it again.
                self.discard(file.key)

    def write(self, key: bytes, data: Tensor, last_used: int) -> None:
        """Writes a block, unless every block that would have to make room for it was used more recently."""
        file = BlockFile(self._namespace, key)
        size = size_on_disk(len(data))
        # An earlier copy is about to be replaced, so it must not be evicted to make room.
        self.touch(key, last_used)
        with self._lock:
            earlier = self._index.get(file) or FileStatus(last_used, size=0)
        last_used = earlier.last_used
        while self._index.total_bytes - earlier.size + size > self._max_bytes:
            if size > self._max_bytes or not self._evict_oldest(used_by=last_used - 1):
                self._reporter.count("evicted")
                return
        try:
            self._write_file(file, data, last_used)
        except OSError as error:
            self._reporter.count("write_failed")
            self._write_log.warning(f"A block cannot be written to --prefix-cache-dir: {error.strerror}")
            return
        with self._lock:
            self._put(file, FileStatus(last_used, size))
        self._reporter.count("written")

    def read(self, key: bytes, num_bytes: int) -> Tensor | None:
        """Returns a block's bytes, or None if its file is missing or damaged."""
        file = BlockFile(self._namespace, key)
        with self._lock:
            if self._index.get(file) is None:
                return None
        try:
            data = self._files.read(file, num_bytes)
        except (OSError, DamagedBlockError) as error:
            self.give_up_read(key, getattr(error, "strerror", None) or str(error))
            return None
        self._reporter.count("read")
        return data

    def give_up_read(self, key: bytes, reason: str) -> None:
        self.discard(key)
        self._reporter.count("read_failed")
        self._read_log.warning(f"A block in --prefix-cache-dir cannot be read, and is computed again: {reason}")

    def _write_file(self, file: BlockFile, data: Tensor, last_used: int) -> None:
        try:
            self._files.write(file, data, last_used)
        except OSError as error:
            # On a full disk, newer blocks still replace older ones.
            if error.errno not in DISK_FULL_ERRORS or not self._evict_oldest(used_by=last_used - 1):
                raise
            self._files.write(file, data, last_used)

    def _evict_oldest(self, used_by: int) -> bool:
        """Deletes the least recently used file, or returns false if none was last used by that time."""
        with self._lock:
            oldest = self._index.oldest()
            if oldest is None or oldest[0] > used_by:
                return False
            _, file = oldest
            self._remove(file)
        self._files.delete(file)
        self._reporter.count("evicted")
        return True

    def _put(self, file: BlockFile, status: FileStatus) -> None:
        if file.namespace == self._namespace and not self._index.get(file):
            self._reporter.add_copy(file.key)
        self._index.put(file, status)
        self._reporter.set_stored_bytes(self._index.total_bytes)

    def _remove(self, file: BlockFile) -> None:
        if file.namespace == self._namespace:
            self._reporter.remove_copy(file.key)
        self._index.remove(file)
        self._reporter.set_stored_bytes(self._index.total_bytes)
