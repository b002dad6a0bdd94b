"""The disk connector on a toy KV cache: eviction, and damaged files, full disks and disks that hang."""

import errno
import os
import shutil
import threading

import pytest
import torch

from local_connector import LocalConnector, keyed_blocks
from serving import TIMEOUT, wait_for
from text_generation_server.layers.kv_cache_spec import KVCacheSpec
from text_generation_server.shard.kv_cache import BLOCK_SIZE
from text_generation_server.shard.kv_connector import disk, loader, writer
from text_generation_server.shard.kv_connector.files import BlockFile, BlockFiles, Namespace, size_on_disk
from text_generation_server.shard.kv_connector.memory import BlockMemory
from text_generation_server.shard.kv_connector.reports import Reporter
from text_generation_server.shard.kv_connector.store import DiskStore
from text_generation_server.shard.step import KVTransfers, ScheduledChunk, StepInput

NAMESPACE = Namespace("a" * 32, "0", "b" * 8)
# A block has 8 bytes of FP8 and 16 of bfloat16.
BLOCK_BYTES = 24
FILE_BYTES = size_on_disk(BLOCK_BYTES)


class FaultyFiles(BlockFiles):
    """Files on a disk that can hang, and that holds a limited number of them."""

    def __init__(self, folder):
        super().__init__(folder)
        self.is_awake = threading.Event()
        self.is_awake.set()
        # It is released each time that a read or a write starts.
        self.arrivals = threading.Semaphore(0)
        self.max_files = 1000

    def write(self, file, data, last_used):
        self._wait()
        if len(list(self._folder.glob("*/*"))) >= self.max_files:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        super().write(file, data, last_used)

    def read(self, file, num_bytes):
        self._wait()
        return super().read(file, num_bytes)

    def _wait(self):
        self.arrivals.release()
        self.is_awake.wait()


class Rank(LocalConnector):
    """A connector over a new KV cache of 64 random blocks."""

    def __init__(self, folder, max_blocks=1000):
        self._bytes = [torch.randint(256, (64, 1, 2, width), dtype=torch.uint8) for width in (4, 8)]
        tensors = [self._bytes[0].view(torch.float8_e4m3fn), self._bytes[1].view(torch.bfloat16)]
        self.files, reporter = FaultyFiles(folder), Reporter()
        store = DiskStore(self.files, NAMESPACE, max_blocks * FILE_BYTES, self.files.scan(NAMESPACE), reporter)
        super().__init__(disk.DiskConnector(BlockMemory([KVCacheSpec(1, 4)] * 2, tensors), store, reporter))

    def contents(self, block_ids):
        return [[tensor[block_id].tolist() for tensor in self._bytes] for block_id in block_ids]

    def compute(self, block_ids, num_hit_blocks=0):
        """Runs a step whose chunk has these new blocks, and overwrites those after its prefix hit."""
        length = (len(block_ids) - num_hit_blocks) * BLOCK_SIZE
        self.connector.start_step(StepInput(chunks=[ScheduledChunk(0, num_hit_blocks * BLOCK_SIZE, length, block_ids)]))
        for tensor in self._bytes:
            tensor[block_ids[num_hit_blocks:]] = 0

    def keep(self, name, num_blocks, is_new=True):
        """Stores the cache's first blocks as a prefix, and waits until they are written."""
        blocks = keyed_blocks(name, range(num_blocks))
        self.store(blocks, is_new)
        self.flush()
        return blocks


@pytest.fixture
def start(tmp_path):
    """A function that starts a rank on the test's folder."""
    ranks = []
    yield lambda **options: ranks.append(Rank(tmp_path, **options)) or ranks[-1]
    for rank in ranks:
        rank.files.is_awake.set()
        rank.connector.flush()


@pytest.fixture
def path_of(tmp_path):
    return lambda block: BlockFiles(tmp_path)._path(BlockFile(NAMESPACE, block.key))


def test_a_long_prefix_is_loaded_into_other_blocks_after_a_restart(start):
    first = start()
    first.keep("a", 40)
    second = start()
    assert second.load(keyed_blocks("a", range(63, 23, -1))) == 40
    assert second.contents(range(63, 23, -1)) == first.contents(range(40))
    assert (first.stats.written, second.stats.read, second.stats.stored_bytes) == (40, 40, 40 * FILE_BYTES)


def test_the_least_recently_used_prefix_is_evicted_from_its_end_across_restarts(start, tmp_path):
    rank = start(max_blocks=8)
    reused, stale = rank.keep("reused", 4), rank.keep("stale", 4)
    rank.keep("reused", 4, is_new=False)
    assert rank.stats.written == 8

    rank = start(max_blocks=8)
    latest = rank.keep("latest", 3)
    assert rank.has(reused + stale + latest) == [True] * 5 + [False] * 3 + [True] * 3
    assert start(max_blocks=5).has(reused + stale + latest) == [True] * 2 + [False] * 6 + [True] * 3
    assert len(list(tmp_path.glob("*/*"))) == 5


@pytest.mark.parametrize("max_blocks", [0, 3])
def test_a_prefix_that_is_too_long_keeps_its_start(start, max_blocks):
    rank = start(max_blocks=max_blocks)
    assert rank.has(rank.keep("a", 5)) == [True] * max_blocks + [False] * (5 - max_blocks)


def test_a_file_from_the_future_is_still_evicted(start, path_of):
    [block] = start().keep("future", 1)
    os.utime(path_of(block), (2**31 - 1, 2**31 - 1))
    rank = start(max_blocks=1)
    assert rank.has([block, *rank.keep("now", 1)]) == [False, True]


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[3] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, BLOCK_BYTES),
        lambda path: os.truncate(path, 100),
        lambda path: path.unlink(),
        lambda path: shutil.copy(min(path.parent.iterdir()), path),
    ],
    ids=["flipped", "empty", "cut", "longer", "deleted", "another block's"],
)
def test_a_damaged_file_ends_the_load_and_is_written_again(start, path_of, damage):
    blocks = start().keep("a", 4)
    rank = start()
    damage(path_of(blocks[2]))
    assert rank.load(blocks) == 2
    assert (rank.has(blocks), rank.stats.read_failed) == ([True, True, False, True], 1)
    # No load has found this one's damage.
    damage(path_of(blocks[3]))
    rank.keep("a", 4)
    assert start().load(blocks) == 4


def test_a_killed_writers_file_is_removed_and_other_files_are_left(start, path_of):
    [block] = start().keep("a", 1)
    unfinished = path_of(block).with_suffix(".x1_y.tmp")
    foreign = [path_of(block).with_name("notes.tmp"), path_of(block).with_suffix(".txt")]
    for path in (unfinished, *foreign):
        path.write_text("text")
    start(max_blocks=0)
    assert sorted(unfinished.parent.iterdir()) == sorted(foreign)


def test_a_folder_that_is_deleted_in_use_fills_again(start, tmp_path):
    rank = start()
    blocks = rank.keep("a", 2)
    shutil.rmtree(tmp_path)
    # The first hit in memory shows that the files are gone, and the second restores them.
    for _ in range(2):
        rank.keep("a", 2, is_new=False)
    assert start().load(blocks) == 2


def test_two_servers_can_write_and_evict_the_same_blocks(start):
    first, second = start(max_blocks=2), start(max_blocks=2)
    blocks = first.keep("a", 2)
    second.keep("a", 2)
    assert first.load(blocks) == 2
    second.keep("b", 2)
    assert first.load(blocks) == 0


def test_a_discarded_block_is_gone_whether_it_was_written_being_written_or_pending(start):
    rank = start()
    written = rank.keep("written", 1)
    assert rank.files.arrivals.acquire(timeout=TIMEOUT)
    rank.files.is_awake.clear()
    unwritten = keyed_blocks("unwritten", [1, 2])
    rank.store(unwritten)
    assert rank.files.arrivals.acquire(timeout=TIMEOUT)
    rank.connector.start_step(StepInput(transfers=KVTransfers(discarded=[block.key for block in written + unwritten])))
    rank.files.is_awake.set()
    rank.flush()
    assert rank.keys == start().keys == set()


def test_on_a_full_disk_newer_blocks_replace_older_ones(start):
    rank = start()
    rank.files.max_files = 3
    older = rank.keep("older", 5)
    assert (rank.has(older), rank.stats.write_failed) == ([True] * 3 + [False] * 2, 2)
    assert rank.has(older + rank.keep("newer", 2)) == [True] + [False] * 4 + [True] * 2


def test_steps_go_on_over_a_hung_disk_and_copy_only_so_much_of_what_they_overwrite(start, monkeypatch):
    monkeypatch.setattr(writer, "MAX_COPIED_BYTES", 3 * BLOCK_BYTES)
    rank = start()
    rank.files.is_awake.clear()
    blocks, expected = keyed_blocks("a", range(7)), rank.contents(range(7))
    rank.store(blocks)
    # The writer has now copied block 0.
    assert rank.files.arrivals.acquire(timeout=TIMEOUT)
    rank.compute([6, 0, 1, 2, 3, 4], num_hit_blocks=1)
    # Blocks that wait for the disk can be loaded already, from a copy or from the KV cache.
    assert rank.load(keyed_blocks("a", [10, 11, 12])) == 3
    assert rank.load([blocks[5]._replace(block_id=13)]) == 1
    assert rank.contents(range(10, 14)) == [*expected[:3], expected[5]]

    rank.files.is_awake.set()
    rank.flush()
    assert (rank.has(blocks), rank.stats.dropped) == ([True] * 3 + [False] * 2 + [True] * 2, 2)
    restarted = start()
    assert restarted.load([*blocks[:3], *blocks[5:]]) == 5
    assert restarted.contents([0, 1, 2, 5, 6]) == expected[:3] + expected[5:]


def test_a_load_does_not_overwrite_a_block_that_waits_for_the_disk(start):
    rank = start()
    rank.files.is_awake.clear()
    blocks, expected = keyed_blocks("a", range(2)), rank.contents(range(2))
    rank.store(blocks)
    assert rank.load(keyed_blocks("a", [1])) == 1
    rank.files.is_awake.set()
    rank.flush()
    restarted = start()
    assert restarted.load(blocks) == 2
    assert restarted.contents(range(2)) == expected


def test_a_flush_gives_up_on_a_hung_disk(start, monkeypatch):
    monkeypatch.setattr(disk, "FLUSH_STALL_SECONDS", 0.01)
    rank = start()
    rank.files.is_awake.clear()
    rank.keep("a", 2)
    assert rank.stats.written == 0


def test_loads_give_up_on_a_hung_disk_and_a_late_read_writes_nothing(start, monkeypatch):
    blocks = start().keep("a", 8)
    rank = start()
    expected = rank.contents(range(8))
    rank.files.is_awake.clear()
    with monkeypatch.context() as patch:
        patch.setattr(loader, "BATCH_TIMEOUT_SECONDS", 1)
        assert rank.load(blocks) == 0
        # Every reader is stuck now, so the next load does not even try.
        patch.setattr(loader, "BATCH_TIMEOUT_SECONDS", 0)
        assert rank.load(blocks[1:]) == 0
    assert rank.stats.read_failed == 1
    rank.files.is_awake.set()
    wait_for(lambda: not rank.connector._loader._read_starts, "the stuck reads to end")
    assert rank.contents(range(8)) == expected
    assert rank.load(blocks[1:]) == 7


def test_a_released_sequences_load_writes_nothing_more(start):
    blocks = start().keep("a", 4)
    rank = start()
    expected = rank.contents(range(4))
    rank.files.is_awake.clear()
    cancelled = rank.start_load(blocks)
    assert rank.files.arrivals.acquire(timeout=TIMEOUT)
    rank.connector.start_step(StepInput(released=[cancelled]))
    rank.files.is_awake.set()
    assert rank.load(keyed_blocks("a", range(10, 14))) == 4
    assert rank.contents(range(4)) == expected
    assert cancelled not in rank.results


def test_a_short_load_does_not_wait_for_a_long_one(start):
    blocks = start().keep("a", 60)
    rank = start()
    rank.files.is_awake.clear()
    long, short = rank.start_load(blocks), rank.start_load(keyed_blocks("a", [63]))
    rank.files.is_awake.set()
    rank.finish_load(long)
    assert list(rank.results.items()) == [(short, 1), (long, 60)]


def test_a_pool_with_no_tensors_has_empty_blocks(start):
    # The toy cache has no sliding window, as a model with only sliding windows has no full-attention tensors.
    rank = start()
    blocks = keyed_blocks("a", [0], is_sliding_window=True)
    rank.store(blocks)
    rank.flush()
    assert start().load(blocks) == 1
