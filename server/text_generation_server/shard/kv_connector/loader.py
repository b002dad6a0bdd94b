"""The loader, which fills KV cache blocks from the disk in the background.

Only the reader threads touch the disk, and they read into memory of their own. So a load can be given up at any time,
and a read that ends late overwrites nothing.
"""

import time
from collections import OrderedDict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Condition, get_ident

from torch import Tensor

from text_generation_server.shard.kv_connector.memory import BlockMemory
from text_generation_server.shard.kv_connector.reports import LoadResult, Reporter
from text_generation_server.shard.kv_connector.store import DiskStore
from text_generation_server.shard.kv_connector.threads import repeat_in_background
from text_generation_server.shard.kv_connector.writer import BlockWriter
from text_generation_server.shard.step import KeyedBlock, Load

# An SSD needs several reads in flight to reach its speed.
NUM_READERS = 4
# Loads take turns, a batch at a time, so that a short one does not wait for a long one.
_BATCH_BLOCKS = 16
# A load ends if one batch takes this long, and its sequence computes the rest.
BATCH_TIMEOUT_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class _ActiveLoad:
    load: Load
    num_loaded: int = 0


class BlockLoader:
    """The active loads, and the threads that run them."""

    def __init__(self, memory: BlockMemory, disk: DiskStore, writer: BlockWriter, reporter: Reporter) -> None:
        self._memory = memory
        self._disk = disk
        self._writer = writer
        self._reporter = reporter
        # The lock is held while a block is filled, so nothing is written for a load once `cancel` has returned.
        self._changed = Condition()
        # The loads by sequence id, in the order of their next turns.
        self._loads: OrderedDict[int, _ActiveLoad] = OrderedDict()
        self._readers = ThreadPoolExecutor(NUM_READERS, "prefix cache's reader")
        # For each reader that is busy, the time at which it started.
        self._read_starts: dict[int, float] = {}
        repeat_in_background("prefix cache's loader", self._run_turn)

    def start(self, load: Load) -> None:
        with self._changed:
            self._loads[load.sequence_id] = _ActiveLoad(load)
            self._changed.notify()

    def cancel(self, sequence_ids: Iterable[int]) -> None:
        # Most sequences have no load, and their release must not wait for the lock.
        for sequence_id in filter(self._loads.__contains__, sequence_ids):
            with self._changed:
                self._loads.pop(sequence_id, None)

    def cancel_all(self) -> None:
        with self._changed:
            self._loads.clear()

    def _run_turn(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._loads)
            active = next(iter(self._loads.values()))
        may_go_on = not self._is_disk_hung() and self._load_batch(active)
        load = active.load
        with self._changed:
            if self._loads.get(load.sequence_id) is not active:
                return
            if may_go_on and active.num_loaded < len(load.blocks):
                self._loads.move_to_end(load.sequence_id)
            else:
                del self._loads[load.sequence_id]
                self._reporter.finish_load(LoadResult(load.load_id, active.num_loaded))

    def _load_batch(self, active: _ActiveLoad) -> bool:
        """Fills the load's next blocks. Returns false if one cannot be read, or the load has been cancelled."""
        deadline = time.monotonic() + BATCH_TIMEOUT_SECONDS
        blocks = active.load.blocks[active.num_loaded : active.num_loaded + _BATCH_BLOCKS]
        reads = [self._readers.submit(self._read, block) for block in blocks]
        try:
            for block, read in zip(blocks, reads, strict=True):
                try:
                    data = read.result(max(deadline - time.monotonic(), 0))
                except TimeoutError:
                    self._disk.give_up_read(block.key, "the disk is too slow")
                    return False
                with self._changed:
                    if data is None or self._loads.get(active.load.sequence_id) is not active:
                        return False
                    self._memory.write(block, data)
                active.num_loaded += 1
            return True
        finally:
            for read in reads:
                read.cancel()

    def _read(self, block: KeyedBlock) -> Tensor | None:
        self._read_starts[get_ident()] = time.monotonic()
        try:
            data = self._writer.pending_data(block.key)
            if data is None:
                return self._disk.read(block.key, self._memory.block_bytes(block.is_sliding_window))
            return data
        finally:
            del self._read_starts[get_ident()]

    def _is_disk_hung(self) -> bool:
        """True if every reader is overdue. Loads then end at once, and do not each wait for the timeout."""
        starts = self._read_starts.copy().values()
        return len(starts) == NUM_READERS and max(starts) < time.monotonic() - BATCH_TIMEOUT_SECONDS
