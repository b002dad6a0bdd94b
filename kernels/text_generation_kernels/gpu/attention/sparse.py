"""Attention over the rows that each token sees of one or two caches.

No two tokens need see the same rows, so a program takes one token's heads. With few tokens, each one's rows are split
among programs. The host does not know how many there are, so the programs share them out and plan their own merge.
"""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels import paging
from text_generation_kernels.gpu.attention import online_softmax, split_kv
from text_generation_kernels.gpu.attention.kv_cache import decode, read
from text_generation_kernels.gpu.attention.online_softmax import NO_PEAK, Partials, Shape
from text_generation_kernels.gpu.attention.paged_cache import Form, Source, locate, most_seen, seen, share
from text_generation_kernels.gpu.device import Gpu, Strided, blocks_of, jit, launch

_MERGE_FIELDS = tl.constexpr(split_kv.MERGE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))


@jit()
def _find(
    source: Source, view: tl.tuple, token: tl.tensor, at: tl.tensor, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the token's rows `at` start in the cache, counting only those that it sees, and which of them there are."""
    table, oldest, count = view
    live = (at >= 0) & (at < count)
    numbers = oldest + at if source.chosen is None else tl.load(source.chosen + token * form.most + at, live, other=0)
    return locate(source, table, numbers, live, form), live


@jit()
def _view(source: Source, token: tl.tensor, form: tl.constexpr) -> tuple[tl.tensor, ...]:
    oldest, count = seen(source, token, form)
    return tl.load(source.firsts + token), oldest, count


@jit()
def _attend_sparsely(
    queries: Strided,
    first: Source,
    second: Source,
    sinks: tl.tensor,
    out: tl.tensor,
    partials: Partials,
    merges: tl.tensor,
    scale: tl.tensor,
    first_form: tl.constexpr,
    second_form: tl.constexpr,
    least: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is tokens and their shares of heads × splits."""
    # Programs that read the same rows are neighbours, and so find them in the L2 cache.
    shares: tl.constexpr = (shape.heads + tile.heads - 1) // tile.heads
    encoding: tl.constexpr = shape.encoding
    token, split = (tl.program_id(0) // shares).to(tl.int64), tl.program_id(1)
    head = tl.program_id(0) % shares * tile.heads + tl.arange(0, tile.rows)
    first_view = _view(first, token, first_form)
    count = first_view[2]
    if second_form is not None:
        second_view = _view(second, token, second_form)
        count += second_view[2]
    size = share(count, tl.num_programs(1), least, tile.keys)
    splits, first_partial = tl.maximum((count + size - 1) // size, 1), token * tl.num_programs(1)
    if split >= splits:
        return
    if split == 0:
        merge = merges + token * _MERGE_FIELDS
        tl.store(merge, token)
        tl.store(merge + 1, (splits > 1).to(tl.int32))
        tl.store(merge + 2, first_partial)
        tl.store(merge + 3, splits)

    live = head < shape.heads
    q = online_softmax.read_queries(
        queries.data + token * queries.token_stride + head * queries.head_stride, live, shape
    )
    state = online_softmax.start(shape, tile)
    if sinks is not None:
        sink = tl.load(sinks + head, head < tl.where(split == 0, shape.heads, 0), other=-float("inf")) * _LOG2_E
        peak = tl.maximum(sink, NO_PEAK)
        state = peak, tl.exp2(sink - peak), state[2]
    # One loop takes both sources, so that its pipeline is filled only once.
    for start in range(split * size, tl.minimum(split * size + size, count), tile.keys):
        at = start + tl.arange(0, tile.keys)
        offsets, exists = _find(first, first_view, token, at, first_form)
        rows = first.cache.data + offsets
        if second_form is not None:
            offsets, is_second = _find(second, second_view, token, at - first_view[2], second_form)
            rows, exists = tl.where(is_second, second.cache.data + offsets, rows), at < count
            # The compiler loses this in the choice, and without it would neither widen nor pipeline the loads.
            rows = tl.multiple_of(rows, min(first_form.alignment, second_form.alignment))
        scores, values = online_softmax.score(q, rows, exists, shape, tile)
        if encoding is not None:
            # One read of FP8 codes for two products would not be pipelined. A modifier keeps the two apart.
            codes = read(rows, exists, 0, shape.value_width, shape.value_slots, ".cg")
            values = decode(codes, values.dtype, encoding, shape.has_fp8)
        state = online_softmax.add(state, scores, exists[None, :], scale, values, tile)
    partial_rows = (first_partial + split) * shape.heads + head
    online_softmax.finish(state, out, token * shape.heads + head, partials, partial_rows, splits > 1, live, shape)


def sparse_attention(
    gpu: Gpu, queries: Tensor, sources: Sequence[paging.PagedCache], value: int, scale: float, sinks: Tensor | None
) -> Tensor:
    (tokens, heads, _), cache = queries.shape, sources[0].cache
    shape = Shape.of(gpu, queries, cache, value, value)
    tile = online_softmax.choose_tile(
        gpu, shape, True, shape.encoding is None, queries.element_size(), cache.element_size()
    )
    if value > online_softmax.WIDEST_HEAD:
        # Four warps lack the registers to hold such rows beside finding the next.
        tile = tile._replace(warps=8)
    # With fewer rows than these, a split would mostly read its queries and write its result.
    least = max(2 * tile.rows, 2 * tile.keys)
    programs, most = tokens * blocks_of(heads, tile.heads), sum(map(most_seen, sources))
    splits = max(1, min(blocks_of(most, least), 2 * gpu.processors // programs))
    out, merged = queries.new_empty(tokens, heads, value), tokens if splits > 1 else 0
    partials = Partials.allocate(out, merged * splits)
    merges = out.new_empty(tokens, split_kv.MERGE_FIELDS, dtype=torch.int32)
    first, second, *_ = *map(Source.of, sources), None
    tensors = Strided.of(queries), first, second, sinks, out, partials, merges
    first_form, second_form, *_ = *map(Form.of, sources), None
    constants = first_form, second_form, least, shape, tile
    stages = gpu.stages_behind(tile.stages, look_ups=1 + any(source.topk_indices is not None for source in sources))
    launch(
        _attend_sparsely,
        (programs, splits),
        *tensors,
        scale * _LOG2_E.value,
        *constants,
        warps=tile.warps,
        stages=stages,
    )
    online_softmax.merge(out, partials, merges, 0, merged, 1)
    return out
