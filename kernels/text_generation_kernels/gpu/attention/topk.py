"""The indexer's top-k, by radix select. It does not sort, and returns each token's indices in ascending order.

The k-th best score is found a byte at a time, from histograms. Where the tokens are few and their contexts long, there
are two stages: each split of a token's scores gives its own top-k as candidates, and the best candidates are then kept.
"""

import math

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention.paged_cache import rows_per_split
from text_generation_kernels.gpu.device import Gpu
from text_generation_kernels.gpu.launch import cdiv, jit, launch, round_up
from text_generation_kernels.paging import PagedCache

# Every row of scores or of candidates, and every split, starts at a multiple of this, so that loads are vectorised.
ROW_ALIGNMENT = tl.constexpr(16)

# A program scans this many scores at a time.
_BLOCK = tl.constexpr(4096)
_NUM_WARPS = 16


@jit()
def to_sortable(scores: tl.tensor) -> tl.tensor:
    """Maps float32 scores to integers that have the same order when read as unsigned. 0.0 and -0.0 become equal."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    # This flips the sign bit of a positive score, and every bit of a negative one.
    return bits ^ ((bits >> 31) | -(2**31))


@jit()
def _load_scores(scores_ptr: tl.tensor, indices: tl.tensor, num_scores: tl.tensor) -> tl.tensor:
    # Rounding the bound up lets each load take 4 scores. Callers must mask the stale ones past the end.
    return tl.load(scores_ptr + indices, indices < (num_scores + 3) // 4 * 4, other=0).to(tl.uint32, bitcast=True)


@jit()
def _find_threshold(scores_ptr: tl.tensor, num_scores: tl.tensor, top_k: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Finds the leading bytes of the k-th best score. Returns (prefix, prefix_mask, num_ties_kept).

    Under `prefix_mask`, the top-k are all the scores above `prefix`, and the first `num_ties_kept` that equal it.
    """
    prefix = tl.full([], 0, tl.uint32)
    prefix_mask = tl.full([], 0, tl.uint32)
    shift = tl.full([], 32, tl.uint32)
    num_ties_kept = tl.full([], top_k, tl.int32)
    num_ties = num_scores
    digits = tl.arange(0, 256)
    while (num_ties > num_ties_kept) & (shift > 0):
        shift -= 8
        histogram = tl.full([256], 0, tl.int32)
        for start in range(0, num_scores, _BLOCK):
            indices = start + tl.arange(0, _BLOCK)
            scores = _load_scores(scores_ptr, indices, num_scores)
            is_tie = (indices < num_scores) & ((scores & prefix_mask) == prefix)
            histogram += tl.histogram(((scores >> shift) & 255).to(tl.int32), 256, is_tie)
        # The next byte is the lowest whose bin cannot be dropped whole.
        digit = tl.sum((tl.cumsum(histogram, 0) <= num_ties - num_ties_kept).to(tl.int32))
        num_ties_kept -= tl.sum(tl.where(digits > digit, histogram, 0))
        num_ties = tl.sum(tl.where(digits == digit, histogram, 0))
        prefix |= digit.to(tl.uint32) << shift
        prefix_mask |= tl.full([], 255, tl.uint32) << shift
    return prefix, prefix_mask, num_ties_kept


@jit()
def _compact(scores: tl.tensor, mask: tl.tensor, threshold: tl.tuple, counts: tl.tuple) -> tuple[tl.tensor, ...]:
    """Returns the output position of each of a block's scores, whether it is kept, and the new `counts`.

    `counts` are the numbers of earlier scores that were above the threshold, and that tied with it.
    """
    prefix, prefix_mask, num_ties_kept = threshold
    above_before, ties_before = counts
    is_above = mask & ((scores & prefix_mask) > prefix)
    is_tie = mask & ((scores & prefix_mask) == prefix)
    # One scan counts both, in the two halves of an int32.
    flags = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)
    running = tl.cumsum(flags, 0)
    total = tl.sum(flags)
    num_above = above_before + (running & 0xFFFF)
    num_ties = ties_before + (running >> 16)
    positions = num_above + tl.minimum(num_ties, num_ties_kept) - 1
    is_kept = is_above | (is_tie & (num_ties <= num_ties_kept))
    return positions, is_kept, (above_before + (total & 0xFFFF), ties_before + (total >> 16))


@jit("first_token", "num_splits")
def _topk_kernel(
    scores_ptr: tl.tensor,
    candidates_ptr: tl.tensor,
    out_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    scores_stride: tl.tensor,
    max_candidates: tl.tensor,
    first_token: tl.tensor,
    num_splits: tl.tensor,
    compress_ratio: tl.constexpr,
    top_k: tl.constexpr,
    min_split_size: tl.constexpr,
) -> None:
    """Runs the first stage if `out_ptr` is None, on a grid of tokens × splits, and otherwise the second, on tokens.

    A token's candidates are `max_candidates` scores, then as many indices. An unsplit token skips the first stage.
    """
    token = tl.program_id(0).to(tl.int64)
    num_keys = tl.load(seq_lens_ptr + first_token + token).to(tl.int32) // compress_ratio
    split_size = rows_per_split(num_keys, num_splits, min_split_size, ROW_ALIGNMENT)
    is_split = num_keys > split_size
    scores_ptr += token * scores_stride
    candidates_ptr += token * 2 * max_candidates
    if out_ptr is None:
        split_start = tl.program_id(1) * split_size
        scores_ptr += split_start
        num_scores = tl.where(is_split, tl.minimum(num_keys - split_start, split_size), 0)
        candidates_ptr += tl.program_id(1) * top_k
    else:
        scores_ptr = tl.where(is_split, candidates_ptr, scores_ptr)
        num_scores = num_keys
        if is_split:
            num_scores = num_keys // split_size * top_k + tl.minimum(num_keys % split_size, top_k)
        out_ptr += (first_token + token) * top_k
        # Pad with -1 if the token sees too few keys.
        for start in range(num_scores, top_k, _BLOCK):
            tl.store(out_ptr + start + tl.arange(0, _BLOCK), -1, start + tl.arange(0, _BLOCK) < top_k)

    # With no more than `top_k` scores, the prefix is empty and all of them tie. So they need not have been written.
    threshold = _find_threshold(scores_ptr, num_scores, top_k)
    counts = tl.full([], 0, tl.int32), tl.full([], 0, tl.int32)
    for start in range(0, num_scores, _BLOCK):
        indices = start + tl.arange(0, _BLOCK)
        scores = _load_scores(scores_ptr, indices, num_scores)
        positions, is_kept, counts = _compact(scores, indices < num_scores, threshold, counts)
        if out_ptr is None:
            tl.store(candidates_ptr + positions, scores.to(tl.int32, bitcast=True), is_kept)
            tl.store(candidates_ptr + max_candidates + positions, split_start + indices, is_kept)
        else:
            if is_split:
                indices = tl.load(candidates_ptr + max_candidates + indices, is_kept)
            tl.store(out_ptr + positions, indices, is_kept)


def select_topk(gpu: Gpu, scores: Tensor, keys: PagedCache, first_token: int, out: Tensor) -> None:
    """Fills the rows of `out` from `first_token` on. `scores`, from `to_sortable`, has a row for each such token."""
    num_tokens, scores_stride = scores.shape
    top_k = out.shape[1]
    min_split_size = round_up(max(_BLOCK.value, 4 * top_k), ROW_ALIGNMENT.value)
    # With √(scores / top_k) splits, a program of either stage scans as many scores.
    balanced_splits = math.isqrt(scores_stride // top_k)
    num_splits = max(1, min(balanced_splits, cdiv(scores_stride, min_split_size), 4 * gpu.num_sms // num_tokens))
    max_candidates = round_up(num_splits * top_k, ROW_ALIGNMENT.value)
    candidates = scores.new_empty(num_tokens, 2, max_candidates)

    def launch_stage(grid: tuple[int, ...], stage_out: Tensor | None) -> None:
        launch(
            _topk_kernel,
            grid,
            scores,
            candidates,
            stage_out,
            keys.block_tables.seq_lens,
            scores_stride,
            max_candidates,
            first_token,
            num_splits,
            keys.compress_ratio,
            top_k,
            min_split_size,
            num_warps=_NUM_WARPS,
        )

    # An empty grid still compiles the first stage, which a longer context will need.
    launch_stage((num_tokens, num_splits if num_splits > 1 else 0), None)
    launch_stage((num_tokens,), out)
