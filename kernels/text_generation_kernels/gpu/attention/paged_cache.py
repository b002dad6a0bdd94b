"""`paging.Rows` as kernels take it: which rows a token sees, and where they lie."""

import math
from typing import Any, NamedTuple, Self

import triton.language as tl

from text_generation_kernels.gpu.attention.kv_cache import Cache
from text_generation_kernels.gpu.device import jit
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS
from text_generation_kernels.paging import PagedCache


class Source(NamedTuple):
    cache: Cache
    ends: Any
    firsts: Any
    blocks: Any
    chosen: Any

    @classmethod
    def of(cls, rows: PagedCache) -> Self:
        chosen = None if rows.topk_indices is None else rows.topk_indices.contiguous()
        return cls(
            Cache.of(rows.cache),
            rows.block_tables.seq_lens,
            rows.block_tables.table_starts,
            rows.block_tables.block_ids,
            chosen,
        )


class Form(NamedTuple):
    """What a kernel is compiled for."""

    block_size: int
    stride: int
    # The size of the window or of the choice, if there is one.
    most: int | None
    # Of an FP8 cache.
    encoding: str | None
    # Each row's address is a multiple of this.
    alignment: int

    @classmethod
    def of(cls, rows: PagedCache) -> Self:
        cache, most = rows.cache, rows.window if rows.topk_indices is None else rows.topk_indices.shape[1]
        alignment = math.gcd(16, cache.data_ptr(), *(cache.stride(axis) * cache.element_size() for axis in (0, 2)))
        return cls(rows.block_tables.block_size, rows.compress_ratio, most, FP8_ENCODINGS.get(cache.dtype), alignment)


def most_seen(rows: PagedCache) -> int:
    """No token sees more rows, even in a replay."""
    whole = rows.block_tables.max_seq_len // rows.compress_ratio
    return min(whole, Form.of(rows).most or whole)


@jit()
def seen(source: Source, token: tl.tensor, form: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first row that a token sees, unless they are chosen, and how many it sees."""
    whole = tl.load(source.ends + token).to(tl.int32) // form.stride
    count = whole if form.most is None else tl.minimum(whole, form.most)
    return whole - count, count


@jit()
def locate(source: Source, table: tl.tensor, numbers: tl.tensor, live: tl.tensor, form: tl.constexpr) -> tl.tensor:
    """Where rows `numbers` start in the cache, for the sequence whose blocks are listed from `table`."""
    # Unsigned, a division by a power of two is one shift.
    positions = ((numbers + 1) * form.stride - 1).to(tl.uint32)
    blocks = tl.load(source.blocks + table + positions // form.block_size, live, other=0)
    within = (positions % form.block_size // form.stride).to(tl.int32)
    return blocks * source.cache.block_stride + within * source.cache.token_stride


@jit()
def share(count: tl.tensor, parts: tl.tensor, least: tl.constexpr, step: tl.constexpr) -> tl.tensor:
    """How many of `count` rows each of up to `parts` programs takes: at least `least`, and a multiple of `step`."""
    return tl.maximum((count + parts * step - 1) // (parts * step) * step, least)
