"""The shard's half of the prefix cache on disk: it hands each step's transfers to the writer and the loader."""

import time
from collections.abc import Callable, Iterator

from loguru import logger

from text_generation_server.shard.kv_cache import BLOCK_SIZE, blocks_for
from text_generation_server.shard.kv_connector.base import KVConnector
from text_generation_server.shard.kv_connector.loader import BlockLoader
from text_generation_server.shard.kv_connector.memory import BlockMemory
from text_generation_server.shard.kv_connector.reports import ConnectorReport, Reporter
from text_generation_server.shard.kv_connector.store import DiskStore
from text_generation_server.shard.kv_connector.writer import BlockWriter
from text_generation_server.shard.step import BlockLocation, KVTransfers, StepInput

# A flush is given up once the disk has finished nothing for this long.
FLUSH_STALL_SECONDS = 10.0


class DiskConnector(KVConnector):
    """A KV connector that keeps this rank's part of each block in a file."""

    def __init__(self, memory: BlockMemory, disk: DiskStore, reporter: Reporter) -> None:
        self._memory = memory
        self._reporter = reporter
        self._writer = BlockWriter(memory, disk, reporter)
        self._loader = BlockLoader(memory, disk, self._writer, reporter)
        # The time of each running sequence's admission, which counts as the last use of its blocks.
        self._admitted_at: dict[int, int] = {}

    def start_step(self, step: StepInput) -> None:
        now = time.time_ns()
        admitted = {admission.sequence_id: now for admission in step.admitted}
        self._admitted_at |= admitted
        self._loader.cancel(step.released)
        if step.transfers:
            self._memory.order_after_steps()
            self._start_stores(step.transfers, now)
        self._writer.vacate(_overwritten_blocks(step))
        for load in step.transfers.loads if step.transfers else ():
            self._loader.start(load)
        for sequence_id in step.released:
            if sequence_id not in admitted:
                self._admitted_at.pop(sequence_id, None)

    def reports(self, is_wanted: Callable[[], bool]) -> Iterator[ConnectorReport]:
        return self._reporter.reports(is_wanted)

    def release_all(self) -> None:
        self._loader.cancel_all()
        self._admitted_at.clear()

    def flush(self) -> None:
        if num_left := self._writer.flush(FLUSH_STALL_SECONDS):
            logger.warning("The disk of --prefix-cache-dir does not answer, so {} blocks are not written", num_left)

    def _start_stores(self, transfers: KVTransfers, now: int) -> None:
        for key in transfers.discarded:
            self._writer.discard(key)
        for store in transfers.stores:
            # Each block is a nanosecond older than the one before it, so that a prefix is evicted from its end.
            last_used = self._admitted_at.get(store.sequence_id, now) - store.block.table_index
            self._writer.store(store.block, last_used, store.is_new)


def _overwritten_blocks(step: StepInput) -> Iterator[BlockLocation]:
    """Yields the blocks that the step's loads and chunks will write to for the first time since their allocation."""
    for load in step.transfers.loads if step.transfers else ():
        yield from (block.location for block in load.blocks)
    for chunk in step.chunks:
        # Any new blocks before these come from a prefix hit, and are only read.
        num_written = blocks_for(chunk.start + chunk.length + chunk.max_drafts) - chunk.start // BLOCK_SIZE
        yield from ((False, block_id) for block_id in chunk.new_blocks[-num_written:])
        yield from ((True, block_id) for block_id in chunk.new_sliding_window_blocks[-num_written:])
