"""Planning split-KV for paged attention, on the host. It knows every chunk's length, so it can balance the work.

A chunk is cut into query tiles of as many tokens as a program takes. If the tiles are too few to fill the GPU, or one
has far more keys than the rest, its keys are split among several tasks, and a merge then combines their results.

A plan is one int32 array: the tasks, then the merges, then the block tables.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Self

from text_generation_kernels.backend import Chunk
from text_generation_kernels.gpu.launch import cdiv

# A task is (first_token, num_tokens, position, table_start, kv_start, kv_end, partial, 0). `first_token` counts within
# the step, and `position` is that token's within its sequence. `partial` is the partial result that the task writes, or
# -1 if it has all of its tile's keys. The last field is padding.
TASK_FIELDS = 8
# A merge is (first_token, num_tokens, first_partial, num_splits).
MERGE_FIELDS = 4

# A split's length is a multiple of this, which every BLOCK_N divides.
_SPLIT_ALIGNMENT = 64
# With fewer keys, a task would spend most of its time loading its queries and storing its result.
_MIN_KEYS_PER_DECODE_SPLIT = 128
_MIN_KEYS_PER_PREFILL_SPLIT = 512

# (num_keys, first_token, num_tokens, position, table_start, kv_start). Every step makes one for each sequence, so it is
# a plain tuple.
_QueryTile = tuple[int, int, int, int, int, int]


class PlanConfig(NamedTuple):
    """Everything that a plan depends on, beside the chunks."""

    # A plan covers either the chunks of one token or the longer ones, since each kind has its own tile and launch.
    is_decode: bool
    # The most tokens in a query tile.
    block_q: int
    # The number of tasks that fills the GPU.
    target_tasks: int
    window: int | None
    block_size: int
    # If False, each chunk's blocks are consecutive, and `table_start` is the first block itself.
    is_paged: bool


class PlanSizes(NamedTuple):
    """The number of each kind of entry that a plan has room for."""

    num_tasks: int
    num_merges: int
    num_partials: int
    num_block_ids: int

    @property
    def merges_offset(self) -> int:
        return self.num_tasks * TASK_FIELDS

    @property
    def block_tables_offset(self) -> int:
        return self.merges_offset + self.num_merges * MERGE_FIELDS

    @classmethod
    def for_graph(cls, chunks: Sequence[Chunk], config: PlanConfig) -> Self:
        """Returns sizes that suffice for this many one-token chunks, at any positions within their block tables."""
        return cls(
            num_tasks=len(chunks) + config.target_tasks,
            num_merges=min(len(chunks), config.target_tasks),
            num_partials=config.target_tasks,
            num_block_ids=sum(len(chunk.block_table) for chunk in chunks),
        )


def make_plan(
    chunks: Sequence[Chunk], config: PlanConfig, sizes: PlanSizes | None = None
) -> tuple["array[int]", PlanSizes]:
    """Returns a plan and its sizes. If `sizes` are given, the tasks and the merges are padded to them with zeros.

    A chunk with no blocks is a graph's padding. It has no keys, and its result is zero.
    """
    block_tables, query_tiles = _cut_into_tiles(chunks, config)
    total_keys = sum(num_keys for num_keys, _, _, _, _, _ in query_tiles) or 1
    min_keys = _MIN_KEYS_PER_DECODE_SPLIT if config.is_decode else _MIN_KEYS_PER_PREFILL_SPLIT
    tasks: list[int] = []
    merges: list[int] = []
    num_partials = 0
    # The tiles with the most keys go first, so that the last programs to start are the quickest.
    for num_keys, first_token, num_tokens, position, table_start, kv_start in sorted(query_tiles, reverse=True):
        kv_end = kv_start + num_keys
        num_splits = min(num_keys * config.target_tasks // total_keys, num_keys // min_keys)
        if num_splits < 2:
            tasks += first_token, num_tokens, position, table_start, kv_start, kv_end, -1, 0
            continue
        split_size = _SPLIT_ALIGNMENT * cdiv(num_keys, _SPLIT_ALIGNMENT * num_splits)
        split_starts = range(kv_start, kv_end, split_size)
        merges += first_token, num_tokens, num_partials, len(split_starts)
        for split_start in split_starts:
            split_end = min(split_start + split_size, kv_end)
            tasks += first_token, num_tokens, position, table_start, split_start, split_end, num_partials, 0
            num_partials += 1
    if sizes is None:
        sizes = PlanSizes(len(tasks) // TASK_FIELDS, len(merges) // MERGE_FIELDS, num_partials, len(block_tables))
    tasks += [0] * (sizes.num_tasks * TASK_FIELDS - len(tasks))
    merges += [0] * (sizes.num_merges * MERGE_FIELDS - len(merges))
    return array("i", tasks + merges) + block_tables, sizes


def _cut_into_tiles(chunks: Sequence[Chunk], config: PlanConfig) -> tuple["array[int]", list[_QueryTile]]:
    """Returns the block tables, end to end, and the query tiles of the chunks that the plan covers."""
    block_tables = array("i")
    query_tiles: list[_QueryTile] = []
    chunk_first_token = 0
    for start, length, block_table, _ in chunks:
        if (length == 1) == config.is_decode:
            if config.is_paged:
                table_start = len(block_tables)
                block_tables.fromlist(list(block_table[: cdiv(start + length, config.block_size)]))
            else:
                table_start = block_table[0]
            for offset in range(0, length, config.block_q):
                position = start + offset
                num_tokens = min(length - offset, config.block_q)
                kv_start = max(position + 1 - config.window, 0) if config.window else 0
                num_keys = position + num_tokens - kv_start if block_table else 0
                query_tiles.append((num_keys, chunk_first_token + offset, num_tokens, position, table_start, kv_start))
        chunk_first_token += length
    return block_tables, query_tiles
