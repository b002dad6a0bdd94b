"""FlashAttention's online softmax, which the paged and the sparse attention kernels share.

Keys arrive a tile at a time. The running state of a query row is the tuple (row_max, row_sum, acc), in base 2:

    row_max = max_j s_j        row_sum = Σ_j 2^(s_j − row_max)        acc = Σ_j 2^(s_j − row_max) × v_j

where s_j = q · k_j × scale × log2(e). The result is acc / row_sum.
"""

from typing import Any, NamedTuple, Self

import torch
import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention.kv_cache import dequantize_kv, load_rows
from text_generation_kernels.gpu.launch import jit
from text_generation_kernels.gpu.numerics import dot, downcast

# A row's maximum before it has seen a key. It is finite, so that a row that sees no key gives no NaN.
INITIAL_MAX = tl.constexpr(-1e30)


class Partials(NamedTuple):
    """Scratch memory for the results of split-KV, until `merge.py` combines them."""

    # [partial results, BLOCK_Q, heads, v_head_dim]: the attention of each row over one split's keys.
    outputs: Any
    # [partial results, BLOCK_Q, heads]: the log-sum-exp of each row's scores, in base 2.
    lse: Any

    @classmethod
    def allocate(cls, out: Tensor, num_tokens: int) -> Self:
        """Makes room for `num_tokens` partial results, each shaped as one token of `out`."""
        _, num_heads, v_head_dim = out.shape
        num_rows = max(num_tokens * num_heads, 1)
        outputs = out.new_empty(num_rows * v_head_dim, dtype=torch.float32)
        return cls(outputs, lse=out.new_empty(num_rows, dtype=torch.float32))


@jit()
def load_queries(q_ptrs: tl.tensor, row_mask: tl.tensor, shape: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Loads query rows in the two parts that `HeadShape` describes."""
    q_main = load_rows(q_ptrs, row_mask, 0, shape.main_dim, shape.main_dim_pow2)
    q_tail = load_rows(q_ptrs, row_mask, shape.main_dim, shape.tail_dim, shape.tail_dim_pow2)
    return q_main, q_tail


@jit()
def initial_state(shape: tl.constexpr, tile: tl.constexpr) -> tuple[tl.tensor, ...]:
    row_max = tl.full([tile.BLOCK_M], INITIAL_MAX, tl.float32)
    row_sum = tl.full([tile.BLOCK_M], 0, tl.float32)
    acc = tl.full([tile.BLOCK_M, shape.v_head_dim_pow2], 0, tl.float32)
    return row_max, row_sum, acc


@jit()
def compute_scores(
    q: tl.tuple, k_ptrs: tl.tensor, key_mask: tl.tensor, shape: tl.constexpr, tile: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Loads a tile of keys and returns q · k, unscaled. It also returns the keys' main part, which is MLA's values."""
    q_main, q_tail = q
    encoding: tl.constexpr = shape.encoding
    k_main = load_rows(k_ptrs, key_mask, 0, shape.main_dim, shape.main_dim_pow2)
    k_main = dequantize_kv(k_main, q_main.dtype, encoding, shape.has_fp8)
    scores = dot(q_main, k_main.T, tl.full([tile.BLOCK_M, tile.BLOCK_N], 0, tl.float32), tile.swap_ab, "ieee")
    if shape.tail_dim > 0:
        k_tail = load_rows(k_ptrs, key_mask, shape.main_dim, shape.tail_dim, shape.tail_dim_pow2)
        k_tail = dequantize_kv(k_tail, q_tail.dtype, encoding, shape.has_fp8)
        scores = dot(q_tail, k_tail.T, scores, tile.swap_ab, "ieee")
    return scores, k_main


@jit()
def update(
    state: tl.tuple, scores: tl.tensor, score_mask: tl.tensor, scale_log2: tl.tensor, v: tl.tensor, tile: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns the state with one more tile of keys. `scale_log2` is the softmax scale × log2(e)."""
    row_max, row_sum, acc = state
    scores = tl.where(score_mask, scores, -float("inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale_log2)
    p = tl.exp2(scores * scale_log2 - new_max[:, None])
    rescale = tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(p, 1)
    acc = dot(downcast(p, v.dtype), v, acc * rescale[:, None], tile.swap_ab, "ieee")
    return new_max, row_sum, acc


@jit()
def store_result(
    state: tl.tuple,
    out_ptr: tl.tensor,
    out_rows: tl.tensor,
    partials: Partials,
    partial_rows: tl.tensor,
    is_partial: tl.tensor,
    row_mask: tl.tensor,
    shape: tl.constexpr,
) -> None:
    """Stores acc / row_sum in the output, or in `partials` if this program had only a split of the keys."""
    row_max, row_sum, acc = state
    acc *= (1 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    columns = tl.arange(0, shape.v_head_dim_pow2)[None, :]
    mask = row_mask[:, None] & (columns < shape.v_head_dim)
    if is_partial:
        tl.store(partials.outputs + partial_rows[:, None] * shape.v_head_dim + columns, acc, mask)
        tl.store(partials.lse + partial_rows, row_max + tl.log2(row_sum), row_mask)
    else:
        out_ptrs = out_ptr + out_rows[:, None] * shape.v_head_dim + columns
        tl.store(out_ptrs, downcast(acc, out_ptr.dtype.element_ty), mask)
