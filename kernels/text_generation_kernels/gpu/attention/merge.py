"""The second stage of split-KV: merging the splits' partial results, weighted by their log-sum-exp."""

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention import split_kv
from text_generation_kernels.gpu.attention.kv_cache import load_rows
from text_generation_kernels.gpu.attention.online_softmax import INITIAL_MAX, Partials
from text_generation_kernels.gpu.launch import jit, launch, pad_for_dot
from text_generation_kernels.gpu.numerics import downcast

_MERGE_FIELDS = tl.constexpr(split_kv.MERGE_FIELDS)
# A program merges this many splits at a time.
_BLOCK_SPLITS = tl.constexpr(16)


@jit("merges_offset")
def _merge_splits_kernel(
    out_ptr: tl.tensor,
    partials: Partials,
    plan_ptr: tl.tensor,
    merges_offset: tl.tensor,
    num_heads: tl.tensor,
    rows_per_partial: tl.tensor,
    v_head_dim: tl.constexpr,
    v_head_dim_pow2: tl.constexpr,
) -> None:
    """The grid is a query tile's rows (tokens × heads) × the plan's merges."""
    row = tl.program_id(0)
    merge_ptr = plan_ptr + merges_offset + tl.program_id(1) * _MERGE_FIELDS
    first_token = tl.load(merge_ptr)
    num_tokens = tl.load(merge_ptr + 1)
    first_partial = tl.load(merge_ptr + 2)
    num_splits = tl.load(merge_ptr + 3)
    if row >= num_tokens * num_heads:
        return

    # This is an online softmax too, with each split's log-sum-exp as its score.
    row_max = tl.full([], INITIAL_MAX, tl.float32)
    row_sum = tl.full([], 0, tl.float32)
    acc = tl.full([v_head_dim_pow2], 0, tl.float32)
    for start in range(0, num_splits, _BLOCK_SPLITS):
        splits = start + tl.arange(0, _BLOCK_SPLITS)
        split_mask = splits < num_splits
        partial_rows = (first_partial + splits).to(tl.int64) * rows_per_partial + row
        lse = tl.load(partials.lse + partial_rows, split_mask, other=-float("inf"))
        outputs = load_rows(partials.outputs + partial_rows * v_head_dim, split_mask, 0, v_head_dim, v_head_dim_pow2)
        new_max = tl.maximum(row_max, tl.max(lse))
        weights = tl.exp2(lse - new_max)
        rescale = tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(weights)
        acc = acc * rescale + tl.sum(outputs * weights[:, None], 0)
    columns = tl.arange(0, v_head_dim_pow2)
    out_ptrs = out_ptr + (first_token.to(tl.int64) * num_heads + row) * v_head_dim + columns
    tl.store(out_ptrs, downcast(acc / row_sum, out_ptr.dtype.element_ty), columns < v_head_dim)


def merge_splits(
    out: Tensor, partials: Partials, plan: Tensor, merges_offset: int, num_merges: int, block_q: int
) -> None:
    """Runs the merges that `plan` lists from `merges_offset` on.

    Call it even with no merges. It then runs nothing, but compiles the kernel, which a longer context will need.
    """
    _, num_heads, v_head_dim = out.shape
    rows_per_partial = block_q * num_heads
    launch(
        _merge_splits_kernel,
        (rows_per_partial, num_merges),
        out,
        partials,
        plan,
        merges_offset,
        num_heads,
        rows_per_partial,
        v_head_dim,
        pad_for_dot(v_head_dim),
    )
