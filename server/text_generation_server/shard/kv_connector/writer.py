"""The writer, which takes blocks from the KV cache to the disk in the background.

A pending block stays where it is, and costs no memory. Only if a step is about to overwrite it is it copied first.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from threading import Condition

from torch import Tensor

from text_generation_server.shard.kv_connector.memory import BlockMemory
from text_generation_server.shard.kv_connector.reports import Reporter
from text_generation_server.shard.kv_connector.store import DiskStore
from text_generation_server.shard.kv_connector.threads import repeat_in_background
from text_generation_server.shard.step import BlockLocation, KeyedBlock

# The most memory for the copies of overwritten blocks. Beyond it, their stores are dropped.
MAX_COPIED_BYTES = 128 << 20


@dataclass(eq=False, slots=True)
class _PendingStore:
    block: KeyedBlock
    last_used: int
    # The block's bytes, once they have been copied out of the KV cache.
    data: Tensor | None = None


class BlockWriter:
    """The queue of pending stores, and the thread that writes them. Only `flush` waits for the disk."""

    def __init__(self, memory: BlockMemory, disk: DiskStore, reporter: Reporter) -> None:
        self._memory = memory
        self._disk = disk
        self._reporter = reporter
        self._changed = Condition()
        # The stores by key, oldest first. Each stays here until it is written.
        self._pending: OrderedDict[bytes, _PendingStore] = OrderedDict()
        # The pending stores whose bytes are still only in the KV cache.
        self._uncopied: dict[BlockLocation, _PendingStore] = {}
        self._copied_bytes = 0
        self._needs_sync = False
        self._is_writing = False
        repeat_in_background("prefix cache's writer", self._write_next)

    def store(self, block: KeyedBlock, last_used: int, is_new: bool) -> None:
        with self._changed:
            has_file = self._disk.touch(block.key, last_used)
            if pending := self._pending.get(block.key):
                pending.last_used = max(pending.last_used, last_used)
            elif is_new or not has_file:
                self._pending[block.key] = self._uncopied[block.location] = _PendingStore(block, last_used)
                self._reporter.add_copy(block.key)
            self._request_sync()

    def discard(self, key: bytes) -> None:
        with self._changed:
            if pending := self._pending.get(key):
                self._remove(pending)
            self._disk.discard(key)
            self._request_sync()

    def vacate(self, locations: Iterable[BlockLocation]) -> None:
        """Lets these blocks be overwritten, by copying those that are pending or else dropping their stores."""
        with self._changed:
            for pending in filter(None, map(self._uncopied.get, locations)):
                if self._copied_bytes < MAX_COPIED_BYTES:
                    self._memory.order_after_steps()
                    self._set_data(pending, self._memory.read(pending.block))
                else:
                    self._remove(pending)
                    self._reporter.count("dropped")

    def pending_data(self, key: bytes) -> Tensor | None:
        """Returns the bytes of a block that has yet to be written, or None if there is no such block."""
        with self._changed:
            pending = self._pending.get(key)
            if pending is None:
                return None
            return self._memory.read(pending.block) if pending.data is None else pending.data

    def flush(self, stall_seconds: float) -> int:
        """Waits until all is written, or nothing has been for `stall_seconds`. Returns the number of blocks left."""
        with self._changed:
            self._request_sync()
            while (self._pending or self._needs_sync or self._is_writing) and self._changed.wait(stall_seconds):
                pass
            return len(self._pending)

    def _write_next(self) -> None:
        with self._changed:
            self._is_writing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._pending or self._needs_sync)
            self._needs_sync = False
            self._is_writing = True
            oldest = next(iter(self._pending.values()), None)
        self._disk.sync()
        if oldest:
            self._write(oldest)

    def _write(self, pending: _PendingStore) -> None:
        key = pending.block.key
        # The copy takes no lock, so that it never holds up a step. It is used only if no step has claimed the block.
        copy = self._memory.read(pending.block)
        with self._changed:
            if self._pending.get(key) is not pending:
                return
            data = self._set_data(pending, copy) if pending.data is None else pending.data
        self._disk.write(key, data, pending.last_used)
        with self._changed:
            if self._pending.get(key) is pending:
                # The block may have been used again during the write.
                self._disk.touch(key, pending.last_used)
                self._remove(pending)
            else:
                self._disk.discard(key)
            self._needs_sync = True

    def _request_sync(self) -> None:
        if not self._needs_sync:
            self._needs_sync = True
            self._changed.notify_all()

    def _set_data(self, pending: _PendingStore, data: Tensor) -> Tensor:
        del self._uncopied[pending.block.location]
        pending.data = data
        self._copied_bytes += len(data)
        return data

    def _remove(self, pending: _PendingStore) -> None:
        del self._pending[pending.block.key]
        if pending.data is None:
            del self._uncopied[pending.block.location]
        else:
            self._copied_bytes -= len(pending.data)
        self._reporter.remove_copy(pending.block.key)
