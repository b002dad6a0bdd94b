"""A `PagedCache` inside a kernel: which of its rows a token sees, and where those rows lie."""

import math
from typing import Any, NamedTuple, Self

import triton.language as tl

from text_generation_kernels.gpu.attention.kv_cache import StridedCache
from text_generation_kernels.gpu.launch import jit
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS
from text_generation_kernels.paging import PagedCache


class PagedTensors(NamedTuple):
    """The tensors of a `PagedCache` and of its `BlockTables`. Inside a kernel, these are pointers."""

    cache: StridedCache
    seq_lens: Any
    table_starts: Any
    block_ids: Any
    topk_indices: Any

    @classmethod
    def of(cls, paged: PagedCache) -> Self:
        tables = paged.block_tables
        topk_indices = None if paged.topk_indices is None else paged.topk_indices.contiguous()
        return cls(StridedCache.of(paged.cache), tables.seq_lens, tables.table_starts, tables.block_ids, topk_indices)


class PagedConfig(NamedTuple):
    """The properties of a `PagedCache` that a kernel is compiled for."""

    block_size: int
    compress_ratio: int
    # The size of the sliding window or of the top-k. None if a token sees every earlier row.
    max_rows: int | None
    # None unless the cache is FP8.
    encoding: str | None
    # Every row's address is a multiple of this many bytes.
    alignment: int

    @classmethod
    def of(cls, paged: PagedCache) -> Self:
        cache = paged.cache
        block_bytes = cache.stride(0) * cache.element_size()
        row_bytes = cache.stride(2) * cache.element_size()
        return cls(
            block_size=paged.block_tables.block_size,
            compress_ratio=paged.compress_ratio,
            max_rows=_row_limit(paged),
            encoding=FP8_ENCODINGS.get(cache.dtype),
            alignment=math.gcd(16, cache.data_ptr(), block_bytes, row_bytes),
        )


def max_visible_rows(paged: PagedCache) -> int:
    """Returns the most rows that any token sees. The bound also holds when a graph is replayed."""
    num_rows = paged.block_tables.max_seq_len // paged.compress_ratio
    limit = _row_limit(paged)
    return min(num_rows, limit) if limit else num_rows


def _row_limit(paged: PagedCache) -> int | None:
    return paged.window if paged.topk_indices is None else paged.topk_indices.shape[1]


@jit()
def visible_rows(paged: PagedTensors, token: tl.tensor, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the first row that a token sees, and how many it sees. With top-k indices, only the count applies."""
    num_rows = tl.load(paged.seq_lens + token).to(tl.int32) // config.compress_ratio
    num_visible = num_rows if config.max_rows is None else tl.minimum(num_rows, config.max_rows)
    return num_rows - num_visible, num_visible


@jit()
def row_offsets(
    paged: PagedTensors, table_start: tl.tensor, rows: tl.tensor, mask: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Returns the offsets in the cache of a sequence's `rows`. Its block table begins at `table_start`."""
    # A row is stored with the last position that it covers. Unsigned, a division by a power of two is one shift.
    positions = ((rows + 1) * config.compress_ratio - 1).to(tl.uint32)
    blocks = tl.load(paged.block_ids + table_start + positions // config.block_size, mask, other=0)
    rows_in_block = (positions % config.block_size // config.compress_ratio).to(tl.int32)
    return blocks * paged.cache.block_stride + rows_in_block * paged.cache.token_stride


@jit()
def rows_per_split(
    num_rows: tl.tensor, num_splits: tl.tensor, min_rows: tl.constexpr, multiple: tl.constexpr
) -> tl.tensor:
    """Divides `num_rows` among up to `num_splits` programs, in shares of `min_rows` or more."""
    return tl.maximum(tl.cdiv(num_rows, num_splits * multiple) * multiple, min_rows)
