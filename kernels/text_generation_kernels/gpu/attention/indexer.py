"""The lightning indexer: scoring every cached key that a token sees, so that `topk.py` can select the best.

The grid is sized for the longest context, as a CUDA graph needs, but each token's keys are split by their real number.
A token that sees no more than `top_k` keys keeps them all, and is not scored.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention.kv_cache import dequantize_kv, load_rows
from text_generation_kernels.gpu.attention.paged_cache import (
    PagedConfig,
    PagedTensors,
    max_visible_rows,
    row_offsets,
    rows_per_split,
)
from text_generation_kernels.gpu.attention.topk import ROW_ALIGNMENT, select_topk, to_sortable
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.launch import Strided, cdiv, jit, launch, pad_for_dot, round_up
from text_generation_kernels.gpu.numerics import dot
from text_generation_kernels.paging import PagedCache

# Tokens are scored in slabs of at most this many scores, which take 256 MB.
_MAX_SCORES = 1 << 26
# With fewer keys, a program would spend most of its time loading its queries.
_MIN_KEYS_PER_SPLIT = tl.constexpr(256)
# This is more than run at once, because in a batch of unequal contexts most programs find nothing to do.
_PROGRAMS_PER_SM = 16
# A step of more tokens is likely to be a prefill, whose tokens can share each load of the keys.
_MAX_DECODE_TOKENS = 64


class _Tile(NamedTuple):
    """A program's tile, all the heads of BLOCK_Q tokens × BLOCK_N keys, and its launch options."""

    BLOCK_Q: int
    num_heads: int
    num_heads_pow2: int
    head_dim: int
    head_dim_pow2: int
    BLOCK_N: int
    has_fp8: bool
    num_warps: int
    num_stages: int


@jit("first_token", "num_tokens")
def _indexer_scores_kernel(
    queries: Strided,
    weights: Strided,
    keys: PagedTensors,
    scores_ptr: tl.tensor,
    scores_stride: tl.tensor,
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    top_k: tl.constexpr,
    config: tl.constexpr,
    tile: tl.constexpr,
) -> None:
    """Stores Σ_h weight_h × ReLU(q_h · k) for each key. The grid is a slab's tokens × splits.

    Within a tile of BLOCK_Q tokens, the first token of each sequence does the work of all of that sequence's tokens.
    """
    encoding: tl.constexpr = config.encoding
    own_token = tl.program_id(0)
    tile_start = own_token // tile.BLOCK_Q * tile.BLOCK_Q
    tile_tokens = tile_start + tl.arange(0, tile.BLOCK_Q)
    # Tokens of one sequence have the same block table.
    table_start = tl.load(keys.table_starts + first_token + own_token)
    table_starts = tl.load(keys.table_starts + first_token + tile_tokens, tile_tokens < num_tokens, other=-1)
    same_sequence = table_starts == table_start
    seq_lens = tl.load(keys.seq_lens + first_token + tile_tokens, same_sequence, other=0).to(tl.int32)
    num_keys = seq_lens // config.compress_ratio
    split_size = rows_per_split(tl.max(num_keys), tl.num_programs(1), _MIN_KEYS_PER_SPLIT, tile.BLOCK_N)
    kv_start = tl.program_id(1) * split_size
    kv_end = tl.minimum(kv_start + split_size, tl.max(num_keys))
    has_earlier_token = tl.min(tl.where(same_sequence, tile_tokens, own_token)) < own_token
    if has_earlier_token | (tl.max(num_keys) <= top_k) | (kv_start >= kv_end):
        return

    q_rows = tl.arange(0, tile.BLOCK_Q * tile.num_heads_pow2)
    token_in_slab = tile_start + q_rows // tile.num_heads_pow2
    head = q_rows % tile.num_heads_pow2
    token = (first_token + token_in_slab).to(tl.int64)
    q_mask = (token_in_slab < num_tokens) & (head < tile.num_heads)
    q_ptrs = queries.data + token * queries.token_stride + head * queries.head_stride
    q = load_rows(q_ptrs, q_mask, 0, tile.head_dim, tile.head_dim_pow2)
    head_weights = tl.load(weights.data + token * weights.token_stride + head, q_mask, other=0.0).to(tl.float32)
    scores_ptrs = scores_ptr + tile_tokens.to(tl.int64)[None, :] * scores_stride
    for n_start in range(kv_start, kv_end, tile.BLOCK_N):
        offs_n = n_start + tl.arange(0, tile.BLOCK_N)
        k_ptrs = keys.cache.data + row_offsets(keys, table_start, offs_n, offs_n < kv_end, config)
        k = load_rows(k_ptrs, offs_n < kv_end, 0, tile.head_dim, tile.head_dim_pow2)
        k = dequantize_kv(k, q.dtype, encoding, tile.has_fp8)
        # With the keys as the left operand, most of the sum over heads is within a thread.
        logits = dot(k, q.T, tl.full([tile.BLOCK_N, q_rows.shape[0]], 0, tl.float32), swap_ab=False, precision="ieee")
        terms = tl.maximum(logits, 0.0) * head_weights[None, :]
        scores = tl.sum(terms.reshape(tile.BLOCK_N, tile.BLOCK_Q, tile.num_heads_pow2), 2)
        tl.store(scores_ptrs + offs_n[:, None], to_sortable(scores), offs_n[:, None] < num_keys[None, :])


def indexer_topk(gpu: Gpu, queries: Tensor, weights: Tensor, keys: PagedCache, top_k: int) -> Tensor:
    """Implements `Backend.indexer_topk`."""
    num_tokens = len(queries)
    max_keys = max_visible_rows(keys)
    tile = _choose_tile(gpu, queries, keys.cache)
    scores_stride = round_up(max(max_keys, 1), ROW_ALIGNMENT.value)
    max_slab_tokens = min(num_tokens, max(_MAX_SCORES // scores_stride, 1))
    scores = queries.new_empty(max_slab_tokens, scores_stride, dtype=torch.int32)
    topk_indices = queries.new_empty(num_tokens, top_k, dtype=torch.int32)
    for first_token in range(0, num_tokens, max_slab_tokens):
        slab_tokens = min(max_slab_tokens, num_tokens - first_token)
        num_splits = min(cdiv(max_keys, _MIN_KEYS_PER_SPLIT.value), cdiv(_PROGRAMS_PER_SM * gpu.num_sms, slab_tokens))
        launch(
            _indexer_scores_kernel,
            # An empty grid still compiles the kernel, which a longer context will need.
            (slab_tokens, num_splits if max_keys > top_k else 0),
            Strided.of(queries),
            Strided.of(weights),
            PagedTensors.of(keys),
            scores,
            scores_stride,
            first_token,
            slab_tokens,
            top_k,
            PagedConfig.of(keys),
            tile,
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
        )
        select_topk(gpu, scores[:slab_tokens], keys, first_token, topk_indices)
    return topk_indices


def _choose_tile(gpu: Gpu, queries: Tensor, key_cache: Tensor) -> _Tile:
    num_tokens, num_heads, head_dim = queries.shape
    num_heads_pow2 = pad_for_dot(num_heads)
    head_dim_pow2 = pad_for_dot(head_dim)
    q_itemsize = queries.element_size()
    k_itemsize = key_cache.element_size()
    prefill_query_rows = 256 // q_itemsize
    block_q = 1 if num_tokens <= _MAX_DECODE_TOKENS else cdiv(prefill_query_rows, num_heads_pow2)
    block_n = 64 if q_itemsize == 2 else 32
    # Shared memory also holds the queries, and a dequantised copy of FP8 keys.
    dequantized_rows = block_n if k_itemsize < q_itemsize else 0
    other_bytes = (block_q * num_heads_pow2 + dequantized_rows) * head_dim_pow2 * q_itemsize + 4096
    num_stages = gpu.num_stages(3, block_n * head_dim_pow2 * k_itemsize, other_bytes)
    return _Tile(
        BLOCK_Q=block_q,
        num_heads=num_heads,
        num_heads_pow2=num_heads_pow2,
        head_dim=head_dim,
        head_dim_pow2=head_dim_pow2,
        BLOCK_N=block_n,
        has_fp8=gpu.has_fp8,
        num_warps=4,
        num_stages=gpu.num_stages_for_indirect_loads(num_stages, num_lookups=1),
    )
