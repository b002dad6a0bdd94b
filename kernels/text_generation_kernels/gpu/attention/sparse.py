"""Sparse attention: each token attends to its own rows of one or two caches, in one softmax.

In DeepSeek-V3.2 this is absorbed MLA over the indexer's top-k. In V4 it covers a sliding window and compressed entries,
with attention sinks.

No two tokens need see the same rows, so a program takes the heads of one token. With few tokens, split-KV divides each
token's rows among programs. Only the device knows how many rows there are, so the kernel plans its own merges.
"""

import math
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention import online_softmax, split_kv
from text_generation_kernels.gpu.attention.kv_cache import dequantize_kv, load_rows
from text_generation_kernels.gpu.attention.merge import merge_splits
from text_generation_kernels.gpu.attention.online_softmax import INITIAL_MAX, Partials
from text_generation_kernels.gpu.attention.paged_cache import (
    PagedConfig,
    PagedTensors,
    max_visible_rows,
    row_offsets,
    rows_per_split,
    visible_rows,
)
from text_generation_kernels.gpu.attention.tiles import HeadShape, choose_tile
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch
from text_generation_kernels.paging import PagedCache

_MERGE_FIELDS = tl.constexpr(split_kv.MERGE_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))


@jit()
def _locate_keys(
    source: PagedTensors,
    token: tl.tensor,
    table_start: tl.tensor,
    first_row: tl.tensor,
    num_visible: tl.tensor,
    indices: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the cache offsets of the token's visible rows at `indices`, and the mask of the indices in range."""
    mask = (indices >= 0) & (indices < num_visible)
    if source.topk_indices is None:
        rows = first_row + indices
    else:
        rows = tl.load(source.topk_indices + token * config.max_rows + indices, mask, other=0)
    return row_offsets(source, table_start, rows, mask, config), mask


@jit()
def _sparse_attention_kernel(
    queries: Strided,
    source1: PagedTensors,
    source2: PagedTensors,
    sinks_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials: Partials,
    merges_ptr: tl.tensor,
    scale_log2: tl.tensor,
    config1: tl.constexpr,
    config2: tl.constexpr,
    min_keys_per_split: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """The grid is (tokens × blocks of heads) × splits. A token's keys are its rows of `source1`, then of `source2`."""
    # Programs that read the same rows are neighbours, and so find them in the L2 cache.
    programs_per_token: tl.constexpr = (shape.num_heads + tile.BLOCK_H - 1) // tile.BLOCK_H
    encoding: tl.constexpr = shape.encoding
    token = (tl.program_id(0) // programs_per_token).to(tl.int64)
    head = tl.program_id(0) % programs_per_token * tile.BLOCK_H + tl.arange(0, tile.BLOCK_M)
    split = tl.program_id(1)

    first_row1, num_keys1 = visible_rows(source1, token, config1)
    table_start1 = tl.load(source1.table_starts + token)
    num_keys = num_keys1
    if config2 is not None:
        first_row2, num_keys2 = visible_rows(source2, token, config2)
        table_start2 = tl.load(source2.table_starts + token)
        num_keys += num_keys2

    split_size = rows_per_split(num_keys, tl.num_programs(1), min_keys_per_split, tile.BLOCK_N)
    num_splits = tl.maximum(tl.cdiv(num_keys, split_size), 1)
    first_partial = token * tl.num_programs(1)
    if split >= num_splits:
        return
    if split == 0:
        # `split_kv.py` gives a merge's fields. An unsplit token needs no merge, so its merge has no tokens.
        merge_ptr = merges_ptr + token * _MERGE_FIELDS
        tl.store(merge_ptr, token)
        tl.store(merge_ptr + 1, (num_splits > 1).to(tl.int32))
        tl.store(merge_ptr + 2, first_partial)
        tl.store(merge_ptr + 3, num_splits)

    row_mask = head < shape.num_heads
    q_ptrs = queries.data + token * queries.token_stride + head * queries.head_stride
    q = online_softmax.load_queries(q_ptrs, row_mask, shape)
    row_max, row_sum, acc = online_softmax.initial_state(shape, tile)
    if sinks_ptr is not None:
        # A sink is a score with no value. Only the first split counts it.
        sink_mask = head < tl.where(split == 0, shape.num_heads, 0)
        sink = tl.load(sinks_ptr + head, sink_mask, other=-float("inf")) * _LOG2_E
        row_max = tl.maximum(sink, INITIAL_MAX)
        row_sum = tl.exp2(sink - row_max)
    state = row_max, row_sum, acc

    # One loop takes both sources, so that its pipeline is filled only once.
    kv_start = split * split_size
    for n_start in range(kv_start, tl.minimum(kv_start + split_size, num_keys), tile.BLOCK_N):
        offs_n = n_start + tl.arange(0, tile.BLOCK_N)
        offsets, key_mask = _locate_keys(source1, token, table_start1, first_row1, num_keys1, offs_n, config1)
        k_ptrs = source1.cache.data + offsets
        if config2 is not None:
            offsets, in_source2 = _locate_keys(
                source2, token, table_start2, first_row2, num_keys2, offs_n - num_keys1, config2
            )
            k_ptrs = tl.where(in_source2, source2.cache.data + offsets, k_ptrs)
            key_mask = offs_n < num_keys
            # The compiler loses the alignment in `tl.where`, and would then neither vectorise nor pipeline the loads.
            k_ptrs = tl.multiple_of(k_ptrs, min(config1.alignment, config2.alignment))
        scores, v = online_softmax.compute_scores(q, k_ptrs, key_mask, shape, tile)
        if encoding is not None:
            # Triton would not pipeline one load of FP8 codes that feeds two dots. So the values get a load of their
            # own, and the cache modifier keeps the compiler from merging it with the keys'.
            cached_v = load_rows(k_ptrs, key_mask, 0, shape.v_head_dim, shape.v_head_dim_pow2, ".cg")
            v = dequantize_kv(cached_v, v.dtype, encoding, shape.has_fp8)
        state = online_softmax.update(state, scores, key_mask[None, :], scale_log2, v, tile)

    out_rows = token * shape.num_heads + head
    partial_rows = (first_partial + split) * shape.num_heads + head
    online_softmax.store_result(state, out_ptr, out_rows, partials, partial_rows, num_splits > 1, row_mask, shape)


def sparse_attention(
    gpu: Gpu, queries: Tensor, sources: Sequence[PagedCache], v_head_dim: int, scale: float, sinks: Tensor | None
) -> Tensor:
    """Implements `Backend.sparse_attention`."""
    num_tokens, num_heads, _ = queries.shape
    source1 = sources[0]
    source2 = sources[1] if len(sources) > 1 else None
    shape = HeadShape.of(gpu, queries, source1.cache, main_dim=v_head_dim, v_head_dim=v_head_dim)
    tile = choose_tile(
        gpu,
        shape,
        is_decode=True,
        values_in_keys=shape.encoding is None,
        q_itemsize=queries.element_size(),
        kv_itemsize=source1.cache.element_size(),
    )
    if shape.has_wide_values:
        # Four warps lack the registers to hold such rows while they locate the next ones.
        tile = tile._replace(num_warps=8)
    # A key's address takes a load from the block table, and before that one from the top-k indices, if there are any.
    num_lookups = 2 if any(source.topk_indices is not None for source in sources) else 1

    # With fewer keys, a split would spend most of its time loading its queries and storing its result.
    min_keys_per_split = 2 * max(tile.BLOCK_M, tile.BLOCK_N)
    max_keys = sum(max_visible_rows(source) for source in sources)
    programs_per_split = num_tokens * cdiv(num_heads, tile.BLOCK_H)
    num_splits = max(1, min(cdiv(max_keys, min_keys_per_split), 2 * gpu.num_sms // programs_per_split))
    num_merges = num_tokens if num_splits > 1 else 0

    out = queries.new_empty(num_tokens, num_heads, v_head_dim)
    partials = Partials.allocate(out, num_merges * num_splits)
    merges = out.new_empty(num_tokens, split_kv.MERGE_FIELDS, dtype=torch.int32)
    launch(
        _sparse_attention_kernel,
        (programs_per_split, num_splits),
        Strided.of(queries),
        PagedTensors.of(source1),
        None if source2 is None else PagedTensors.of(source2),
        sinks,
        out,
        partials,
        merges,
        scale * _LOG2_E.value,
        PagedConfig.of(source1),
        None if source2 is None else PagedConfig.of(source2),
        min_keys_per_split,
        shape,
        tile,
        num_warps=tile.num_warps,
        num_stages=gpu.num_stages_for_indirect_loads(tile.num_stages, num_lookups),
    )
    merge_splits(out, partials, merges, merges_offset=0, num_merges=num_merges, block_q=1)
    return out
