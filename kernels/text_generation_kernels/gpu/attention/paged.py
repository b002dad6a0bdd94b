"""Paged attention: one kernel for prompts and decoding, grouped queries and latents.

A program's rows are tokens × the query heads that share a key head, so each key is read once for all of them.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention import online_softmax, split_kv
from text_generation_kernels.gpu.attention.kv_cache import Cache, decode, read
from text_generation_kernels.gpu.attention.metadata import Spans
from text_generation_kernels.gpu.attention.online_softmax import Partials, Shape
from text_generation_kernels.gpu.attention.split_kv import Division
from text_generation_kernels.gpu.device import Gpu, Strided, blocks_of, jit, launch, power_of_two
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS

_TASK_FIELDS = tl.constexpr(split_kv.TASK_FIELDS)


class _Paging(NamedTuple):
    block_size: int
    paged: bool
    windowed: bool


@jit()
def _look_up(
    tables: tl.tensor, table: tl.tensor, first: tl.tensor, end: tl.tensor, paging: tl.constexpr, keys: tl.constexpr
) -> tl.tensor:
    """The block of each of the `keys` from `first`, or only the first's where that places them all."""
    at = first if not paging.paged or paging.block_size % keys == 0 else first + tl.arange(0, keys)
    index = table + at // paging.block_size
    return tl.load(tables + index, at < end, other=0) if paging.paged else index


@jit()
def _locate(
    cache: Cache, blocks: tl.tensor, head: tl.tensor, first: tl.tensor, paging: tl.constexpr, keys: tl.constexpr
) -> tl.tensor:
    starts, steps = cache.data + head * cache.head_stride + blocks.to(tl.int64) * cache.block_stride, tl.arange(0, keys)
    if not paging.paged:
        rows = starts + steps * cache.block_stride
    elif paging.block_size % keys == 0:
        rows = starts + first % paging.block_size * cache.token_stride + steps * cache.token_stride
    else:
        rows = starts + (first + steps) % paging.block_size * cache.token_stride
    return rows


@jit("first_block", "window")
def _attend(
    queries: Strided,
    keys: Cache,
    values: Cache,
    out: tl.tensor,
    partials: Partials,
    plan: tl.tensor,
    first_block: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    paging: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    # Programs that read the same keys are neighbours, and so find them in the L2 cache.
    shares: tl.constexpr = (shape.group + tile.heads - 1) // tile.heads
    programs: tl.constexpr = shares * (shape.heads // shape.group)
    task, program = plan + tl.program_id(0) // programs * _TASK_FIELDS, tl.program_id(0) % programs
    first_row, tokens, position, table = tl.load(task), tl.load(task + 1), tl.load(task + 2), tl.load(task + 3)
    begin, end, partial = tl.load(task + 4), tl.load(task + 5), tl.load(task + 6)
    if tokens == 0:
        return
    encoding: tl.constexpr = shape.encoding
    key_head = (program // shares).to(tl.int64)
    token = tl.arange(0, tile.rows) // tile.heads
    member = program % shares * tile.heads + tl.arange(0, tile.rows) % tile.heads
    live, head, row = (token < tokens) & (member < shape.group), key_head * shape.group + member, first_row + token
    query_rows = queries.data + row.to(tl.int64) * queries.token_stride + head * queries.head_stride
    q, state = online_softmax.read_queries(query_rows, live, shape), online_softmax.start(shape, tile)

    # The first and last key that each row sees.
    oldest, newest = tl.maximum(position + token - window + 1, begin), tl.minimum(position + token, end - 1)
    start, steps = begin // tile.keys * tile.keys, tl.arange(0, tile.keys)
    # Blocks are looked up a turn ahead. Within a turn, the look-up would take a stage from the keys' pipeline.
    blocks = _look_up(plan + first_block, table, start, end, paging, tile.keys)
    for first in range(start, end, tile.keys):
        # Past the end may lie NaN, which a weight of zero would not hide.
        exists = steps < end - first
        key_rows = _locate(keys, blocks, key_head, first, paging, tile.keys)
        scores, v = online_softmax.score(q, key_rows, exists, shape, tile)
        if values is not None:
            value_rows = _locate(values, blocks, key_head, first, paging, tile.keys)
            cached = read(value_rows, exists, 0, shape.value_width, shape.value_slots)
            v = decode(cached, v.dtype, encoding, shape.has_fp8)
        blocks = _look_up(plan + first_block, table, first + tile.keys, end, paging, tile.keys)

        is_seen = steps[None, :] <= (newest - first)[:, None]
        if paging.windowed:
            is_seen &= steps[None, :] >= (oldest - first)[:, None]
        state = online_softmax.add(state, scores, is_seen, scale, v, tile)

    partial_rows = (partial * tile.tokens + token) * shape.heads + head
    online_softmax.finish(
        state, out, row.to(tl.int64) * shape.heads + head, partials, partial_rows, partial >= 0, live, shape
    )


def attention(
    gpu: Gpu, queries: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float, window: int | None
) -> Tensor:
    (tokens, heads, width), (_, key_heads, block_size, value) = queries.shape, values.shape
    # One read of FP8 codes for two products would not be pipelined, and the second read finds them in the L2 cache.
    is_latent = _is_front_of(values, keys) and keys.dtype not in FP8_ENCODINGS
    front = value if is_latent else min(width, max(16, power_of_two(width + 1) // 2))
    paged = block_size > 1 or not spans.are_ranges
    paging, shape = _Paging(block_size, paged, bool(window)), Shape.of(gpu, queries, keys, front, value)
    out = queries.new_empty(tokens, heads, value)
    tensors = Strided.of(queries), Cache.of(keys), None if is_latent else Cache.of(values), out
    for lone in spans.kinds:
        tile = online_softmax.choose_tile(gpu, shape, lone, is_latent, queries.element_size(), keys.element_size())
        programs = key_heads * blocks_of(shape.group, tile.heads)
        tasks = blocks_of(gpu.processors * (4 if lone and value <= online_softmax.WIDEST_HEAD else 2), programs)
        plan, room = spans.plan(Division(lone, tile.tokens, tasks, window, block_size, paged))
        partials = Partials.allocate(out, room.partials * tile.tokens)
        numbers = room.first_block, scale * math.log2(math.e), min(window or 2**30, 2**30)
        arguments = *tensors, partials, plan, *numbers, paging, shape, tile
        launch(_attend, (room.tasks * programs,), *arguments, warps=tile.warps, stages=tile.stages)
        online_softmax.merge(out, partials, plan, room.first_merge, room.merges, tile.tokens)
    return out


def _is_front_of(values: Tensor, keys: Tensor) -> bool:
    layouts = [(x.untyped_storage(), x.storage_offset(), x.stride()) for x in (values, keys)]
    return layouts[0] == layouts[1] and values.shape[3] <= keys.shape[3]
