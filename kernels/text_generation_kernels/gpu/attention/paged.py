"""Paged FlashAttention with split-KV: one kernel for prefill and decode, and for MLA and grouped-query attention.

A program's query rows are tokens × the query heads that share a KV head, so each key is loaded once for all of them.

MLA (multi-head latent attention) comes here in either form. In the absorbed form, it is multi-query attention whose
values are the first `kv_lora_rank` columns of its keys, so one load serves as both. In the expanded form, it is
ordinary attention over temporary keys and values, which come as a cache with consecutive blocks of one token.
"""

import math
from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention import online_softmax, split_kv
from text_generation_kernels.gpu.attention.kv_cache import StridedCache, dequantize_kv, load_rows
from text_generation_kernels.gpu.attention.merge import merge_splits
from text_generation_kernels.gpu.attention.metadata import TritonAttentionMetadata
from text_generation_kernels.gpu.attention.online_softmax import Partials
from text_generation_kernels.gpu.attention.split_kv import PlanConfig
from text_generation_kernels.gpu.attention.tiles import HeadShape, choose_tile
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.launch import MIN_DOT_SIZE, Strided, cdiv, jit, launch, next_power_of_2
from text_generation_kernels.gpu.numerics import FP8_ENCODINGS

_TASK_FIELDS = tl.constexpr(split_kv.TASK_FIELDS)
# This is longer than any context, and still leaves room for int32 arithmetic.
_UNLIMITED_WINDOW = 2**30


class _Paging(NamedTuple):
    block_size: int
    # If False, blocks have one token and are consecutive, so there is no block table to load.
    is_paged: bool
    has_window: bool


@jit()
def _load_block_ids(
    block_tables_ptr: tl.tensor,
    table_start: tl.tensor,
    n_start: tl.tensor,
    kv_end: tl.tensor,
    paging: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns the blocks of the BLOCK_N keys from `n_start`, or only the first key's if that locates them all."""
    positions = n_start if not paging.is_paged or paging.block_size % BLOCK_N == 0 else n_start + tl.arange(0, BLOCK_N)
    index = table_start + positions // paging.block_size
    return tl.load(block_tables_ptr + index, positions < kv_end, other=0) if paging.is_paged else index


@jit()
def _row_pointers(
    cache: StridedCache,
    block_ids: tl.tensor,
    kv_head: tl.tensor,
    n_start: tl.tensor,
    paging: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Returns pointers to the BLOCK_N keys or values from position `n_start`, given what `_load_block_ids` returned."""
    block_ptrs = cache.data + kv_head * cache.head_stride + block_ids.to(tl.int64) * cache.block_stride
    offs_n = tl.arange(0, BLOCK_N)
    if not paging.is_paged:
        row_ptrs = block_ptrs + offs_n * cache.block_stride
    elif paging.block_size % BLOCK_N == 0:
        row_ptrs = block_ptrs + n_start % paging.block_size * cache.token_stride + offs_n * cache.token_stride
    else:
        row_ptrs = block_ptrs + (n_start + offs_n) % paging.block_size * cache.token_stride
    return row_ptrs


@jit("block_tables_offset", "window")
def _paged_attention_kernel(
    queries: Strided,
    key_cache: StridedCache,
    value_cache: StridedCache,
    out_ptr: tl.tensor,
    partials: Partials,
    plan_ptr: tl.tensor,
    block_tables_offset: tl.tensor,
    scale_log2: tl.tensor,
    window: tl.tensor,
    paging: tl.constexpr,
    shape: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """A program takes one task of the plan, for BLOCK_H query heads. With no `value_cache`, values are in the keys."""
    # Programs that read the same keys are neighbours, and so find them in the L2 cache.
    programs_per_kv_head: tl.constexpr = (shape.num_queries_per_kv + tile.BLOCK_H - 1) // tile.BLOCK_H
    programs_per_task: tl.constexpr = programs_per_kv_head * (shape.num_heads // shape.num_queries_per_kv)
    task_ptr = plan_ptr + tl.program_id(0) // programs_per_task * _TASK_FIELDS
    pid_in_task = tl.program_id(0) % programs_per_task
    first_token = tl.load(task_ptr)
    num_tokens = tl.load(task_ptr + 1)
    position = tl.load(task_ptr + 2)
    table_start = tl.load(task_ptr + 3)
    kv_start = tl.load(task_ptr + 4)
    kv_end = tl.load(task_ptr + 5)
    partial = tl.load(task_ptr + 6)
    if num_tokens == 0:
        return

    encoding: tl.constexpr = shape.encoding
    kv_head = (pid_in_task // programs_per_kv_head).to(tl.int64)
    token_in_tile = tl.arange(0, tile.BLOCK_M) // tile.BLOCK_H
    head_in_group = pid_in_task % programs_per_kv_head * tile.BLOCK_H + tl.arange(0, tile.BLOCK_M) % tile.BLOCK_H
    row_mask = (token_in_tile < num_tokens) & (head_in_group < shape.num_queries_per_kv)
    head = kv_head * shape.num_queries_per_kv + head_in_group
    token = first_token + token_in_tile
    q_ptrs = queries.data + token.to(tl.int64) * queries.token_stride + head * queries.head_stride
    q = online_softmax.load_queries(q_ptrs, row_mask, shape)
    state = online_softmax.initial_state(shape, tile)

    # A row sees those of this split's keys that are within its window, and not after its own position.
    first_visible = tl.maximum(position + token_in_tile - window + 1, kv_start)
    last_visible = tl.minimum(position + token_in_tile, kv_end - 1)
    aligned_start = kv_start // tile.BLOCK_N * tile.BLOCK_N
    offs_n = tl.arange(0, tile.BLOCK_N)
    block_tables_ptr = plan_ptr + block_tables_offset
    # Block ids are loaded an iteration ahead. In the same iteration, they would take a stage from the keys' pipeline.
    block_ids = _load_block_ids(block_tables_ptr, table_start, aligned_start, kv_end, paging, tile.BLOCK_N)
    for n_start in range(aligned_start, kv_end, tile.BLOCK_N):
        # The cache may hold NaN past the end, which a weight of zero would not hide.
        key_mask = offs_n < kv_end - n_start
        k_ptrs = _row_pointers(key_cache, block_ids, kv_head, n_start, paging, tile.BLOCK_N)
        scores, v = online_softmax.compute_scores(q, k_ptrs, key_mask, shape, tile)
        if value_cache is not None:
            v_ptrs = _row_pointers(value_cache, block_ids, kv_head, n_start, paging, tile.BLOCK_N)
            cached_v = load_rows(v_ptrs, key_mask, 0, shape.v_head_dim, shape.v_head_dim_pow2)
            v = dequantize_kv(cached_v, v.dtype, encoding, shape.has_fp8)
        block_ids = _load_block_ids(block_tables_ptr, table_start, n_start + tile.BLOCK_N, kv_end, paging, tile.BLOCK_N)

        score_mask = offs_n[None, :] <= (last_visible - n_start)[:, None]
        if paging.has_window:
            score_mask &= offs_n[None, :] >= (first_visible - n_start)[:, None]
        state = online_softmax.update(state, scores, score_mask, scale_log2, v, tile)

    out_rows = token.to(tl.int64) * shape.num_heads + head
    partial_rows = (partial * tile.BLOCK_Q + token_in_tile) * shape.num_heads + head
    online_softmax.store_result(state, out_ptr, out_rows, partials, partial_rows, partial >= 0, row_mask, shape)


def paged_attention(
    gpu: Gpu,
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    metadata: TritonAttentionMetadata,
    scale: float,
    window: int | None,
) -> Tensor:
    """Implements `Backend.attention`."""
    num_tokens, num_heads, head_dim = queries.shape
    _, num_kv_heads, block_size, v_head_dim = value_cache.shape
    # An FP8 cache is loaded twice even in absorbed MLA. Triton would not pipeline one load of FP8 codes that feeds two
    # dots, and the second load finds them in the L2 cache.
    values_in_keys = _is_prefix_view(value_cache, key_cache) and key_cache.dtype not in FP8_ENCODINGS
    if values_in_keys:
        main_dim = v_head_dim
    else:
        previous_power_of_2 = next_power_of_2(head_dim + 1) // 2
        main_dim = min(head_dim, max(MIN_DOT_SIZE, previous_power_of_2))
    shape = HeadShape.of(gpu, queries, key_cache, main_dim, v_head_dim)
    is_paged = block_size > 1 or not metadata.has_consecutive_blocks
    paging = _Paging(block_size, is_paged, has_window=bool(window))
    out = queries.new_empty(num_tokens, num_heads, v_head_dim)

    for is_decode in metadata.launch_kinds:
        tile = choose_tile(gpu, shape, is_decode, values_in_keys, queries.element_size(), key_cache.element_size())
        programs_per_task = num_kv_heads * cdiv(shape.num_queries_per_kv, tile.BLOCK_H)
        programs_per_sm = 4 if is_decode and not shape.has_wide_values else 2
        target_tasks = cdiv(gpu.num_sms * programs_per_sm, programs_per_task)
        plan, sizes = metadata.plan(PlanConfig(is_decode, tile.BLOCK_Q, target_tasks, window, block_size, is_paged))
        partials = Partials.allocate(out, sizes.num_partials * tile.BLOCK_Q)
        launch(
            _paged_attention_kernel,
            (sizes.num_tasks * programs_per_task,),
            Strided.of(queries),
            StridedCache.of(key_cache),
            None if values_in_keys else StridedCache.of(value_cache),
            out,
            partials,
            plan,
            sizes.block_tables_offset,
            scale * math.log2(math.e),
            min(window or _UNLIMITED_WINDOW, _UNLIMITED_WINDOW),
            paging,
            shape,
            tile,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        merge_splits(out, partials, plan, sizes.merges_offset, sizes.num_merges, tile.BLOCK_Q)
    return out


def _is_prefix_view(value_cache: Tensor, key_cache: Tensor) -> bool:
    """Returns True if `value_cache` is a view of the first columns of `key_cache`, as in absorbed MLA."""
    return bool(
        value_cache.untyped_storage() == key_cache.untyped_storage()
        and value_cache.storage_offset() == key_cache.storage_offset()
        and value_cache.stride() == key_cache.stride()
        and value_cache.shape[3] <= key_cache.shape[3]
    )
