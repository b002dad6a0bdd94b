"""The indexer: scoring every row that a token sees, for `ranking` to keep the best.

The grid is fixed by the longest context, but each token's rows are shared out by their real number. A token that sees
no more rows than it may keep is not scored.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels import paging
from text_generation_kernels.gpu.attention import topk
from text_generation_kernels.gpu.attention.kv_cache import decode, read
from text_generation_kernels.gpu.attention.paged_cache import Form, Source, locate, most_seen, share
from text_generation_kernels.gpu.device import Gpu, Strided, blocks_of, jit, launch, power_of_two
from text_generation_kernels.gpu.numerics import dot

# Tokens are taken in slabs with at most this many scores, which is 256 MB.
_MOST_SCORES = 1 << 26
# With fewer keys than these, a program would mostly read its queries.
_LEAST_KEYS = tl.constexpr(256)
# More than run at once: in a batch of unequal contexts, most find nothing to do.
_PROGRAMS_FOR_A_PROCESSOR = 16
# A step of more tokens is likely to be a prompt, whose tokens can share each read of the keys.
_MOST_LONE_TOKENS = 64


class _Tile(NamedTuple):
    tokens: int
    heads: int
    head_slots: int
    width: int
    slots: int
    keys: int
    has_fp8: bool
    warps: int
    stages: int


@jit("first_token", "tokens")
def _score_rows(
    queries: Strided,
    weights: Strided,
    keys: Source,
    ranks: tl.tensor,
    pitch: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    count: tl.constexpr,
    form: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is a slab's tokens × splits. In each tile of tokens, the first of a sequence works for all of it."""
    encoding: tl.constexpr = form.encoding
    own = tl.program_id(0)
    members = own // tile.tokens * tile.tokens + tl.arange(0, tile.tokens)
    table = tl.load(keys.firsts + first_token + own)
    is_along = tl.load(keys.firsts + first_token + members, members < tokens, other=-1) == table
    counts = tl.load(keys.ends + first_token + members, is_along, other=0).to(tl.int32) // form.stride
    size = share(tl.max(counts), tl.num_programs(1), _LEAST_KEYS, tile.keys)
    begin = tl.program_id(1) * size
    end = tl.minimum(begin + size, tl.max(counts))
    if (tl.min(tl.where(is_along, members, own)) < own) | (tl.max(counts) <= count) | (begin >= end):
        return

    columns = tl.arange(0, tile.tokens * tile.head_slots)
    member, head = own // tile.tokens * tile.tokens + columns // tile.head_slots, columns % tile.head_slots
    token, live = (first_token + member).to(tl.int64), (member < tokens) & (head < tile.heads)
    q = read(queries.data + token * queries.token_stride + head * queries.head_stride, live, 0, tile.width, tile.slots)
    factors = tl.load(weights.data + token * weights.token_stride + head, live, other=0.0).to(tl.float32)
    ranks += members.to(tl.int64)[None, :] * pitch
    for first in range(begin, end, tile.keys):
        numbers = first + tl.arange(0, tile.keys)
        rows = keys.cache.data + locate(keys, table, numbers, numbers < end, form)
        k = decode(read(rows, numbers < end, 0, tile.width, tile.slots), q.dtype, encoding, tile.has_fp8)
        # With the keys on the left, most of the sum over heads is within a thread.
        products = dot(k, q.T, tl.full([tile.keys, columns.shape[0]], 0, tl.float32), False, "ieee")
        terms = (tl.maximum(products, 0.0) * factors[None, :]).reshape(tile.keys, tile.tokens, tile.head_slots)
        tl.store(ranks + numbers[:, None], topk.rank(tl.sum(terms, 2)), numbers[:, None] < counts[None, :])


def select_rows(gpu: Gpu, queries: Tensor, weights: Tensor, keys: paging.PagedCache, count: int) -> Tensor:
    tokens, most, source, form = len(queries), most_seen(keys), Source.of(keys), Form.of(keys)
    tile = _choose_tile(gpu, queries, keys.cache)
    # Each token's scores are aligned, whatever the context.
    pitch = 16 * blocks_of(max(most, 1), 16)
    slab = min(tokens, max(_MOST_SCORES // pitch, 1))
    ranks, chosen = (queries.new_empty(shape, dtype=torch.int32) for shape in ((slab, pitch), (tokens, count)))
    for first in range(0, tokens, slab):
        own = min(slab, tokens - first)
        splits = min(blocks_of(most, _LEAST_KEYS.value), blocks_of(_PROGRAMS_FOR_A_PROCESSOR * gpu.processors, own))
        arguments = Strided.of(queries), Strided.of(weights), source, ranks, pitch, first, own, count, form, tile
        launch(_score_rows, (own, splits if most > count else 0), *arguments, warps=tile.warps, stages=tile.stages)
        topk.keep_best(gpu, ranks[:own], keys, first, chosen)
    return chosen


def _choose_tile(gpu: Gpu, queries: Tensor, cache: Tensor) -> _Tile:
    (tokens, heads, width), size = queries.shape, queries.element_size()
    head_slots, slots = (max(16, power_of_two(number)) for number in (heads, width))
    together = 1 if tokens <= _MOST_LONE_TOKENS else blocks_of(256 // size, head_slots)
    keys = 64 if size == 2 else 32
    # Beside the keys are the queries, and a decoded copy of FP8 keys.
    other = (together * head_slots + (keys if cache.element_size() < size else 0)) * slots * size + 4096
    stages = gpu.stages_behind(gpu.stages(3, keys * slots * cache.element_size(), other), look_ups=1)
    return _Tile(together, heads, head_slots, width, slots, keys, gpu.has_fp8, 4, stages)
