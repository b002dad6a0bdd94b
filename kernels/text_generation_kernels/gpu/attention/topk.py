"""Keeping the best of a token's scores, in their order. Nothing here sorts.

The lowest score to keep is found a byte at a time, from histograms. Where tokens are few and their rows many, each part
of the rows first gives its own best, and the best of those are kept.
"""

import math

import triton.language as tl
from torch import Tensor

from text_generation_kernels.gpu.attention.paged_cache import share
from text_generation_kernels.gpu.device import Gpu, blocks_of, jit, launch
from text_generation_kernels.paging import PagedCache

_STEP = tl.constexpr(4096)
_WARPS = 16


@jit()
def rank(scores: tl.tensor) -> tl.tensor:
    """Integers that, read as unsigned, are ordered as the float32 `scores` are. The two zeros are equal."""
    bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
    return bits ^ ((bits >> 31) | -(2**31))


@jit()
def _read(ranks: tl.tensor, at: tl.tensor, size: tl.tensor) -> tl.tensor:
    # Past `size` lies other scratch memory. Reading up to a multiple of 4 lets each load take that many.
    return tl.load(ranks + at, at < (size + 3) // 4 * 4, other=0).to(tl.uint32, bitcast=True)


@jit()
def _find_lowest(ranks: tl.tensor, size: tl.tensor, count: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Under the `mask`, the best `count` are all the ranks above `lowest` and `wanted` of those equal to it."""
    lowest, mask, shift = tl.full([], 0, tl.uint32), tl.full([], 0, tl.uint32), tl.full([], 32, tl.uint32)
    wanted, equal, digits = tl.full([], count, tl.int32), size, tl.arange(0, 256)
    while (equal > wanted) & (shift > 0):
        shift -= 8
        tally = tl.full([256], 0, tl.int32)
        for first in range(0, size, _STEP):
            at = first + tl.arange(0, _STEP)
            values = _read(ranks, at, size)
            tally += tl.histogram((values >> shift & 255).to(tl.int32), 256, (at < size) & (values & mask == lowest))
        digit = tl.sum((tl.cumsum(tally, 0) <= equal - wanted).to(tl.int32))
        wanted, equal = wanted - tl.sum(tl.where(digits > digit, tally, 0)), tl.sum(tl.where(digits == digit, tally, 0))
        lowest, mask = lowest | digit.to(tl.uint32) << shift, mask | tl.full([], 255, tl.uint32) << shift
    return lowest, mask, wanted


@jit()
def _place(values: tl.tensor, exists: tl.tensor, cut: tl.tuple, before: tl.tuple) -> tuple[tl.tensor, ...]:
    """Each value's place among the kept, whether it is kept, and the new counts of those above and at the `cut`."""
    lowest, mask, wanted = cut
    is_above, is_equal = exists & (values & mask > lowest), exists & (values & mask == lowest)
    # One scan counts both.
    ones = is_above.to(tl.int32) + (is_equal.to(tl.int32) << 16)
    sums, total = tl.cumsum(ones, 0), tl.sum(ones)
    above, equal = before[0] + (sums & 0xFFFF), before[1] + (sums >> 16)
    after = before[0] + (total & 0xFFFF), before[1] + (total >> 16)
    return above + tl.minimum(equal, wanted) - 1, is_above | (is_equal & (equal <= wanted)), after


@jit("first_token", "parts")
def _keep(
    ranks: tl.tensor,
    finalists: tl.tensor,
    chosen: tl.tensor,
    ends: tl.tensor,
    pitch: tl.tensor,
    finalist_pitch: tl.tensor,
    first_token: tl.tensor,
    parts: tl.tensor,
    stride: tl.constexpr,
    count: tl.constexpr,
    least: tl.constexpr,
) -> None:
    """With no `chosen`, the grid is tokens × parts, and each part writes its `finalists`: ranks, then rows."""
    own = tl.program_id(0).to(tl.int64)
    rows = tl.load(ends + first_token + own).to(tl.int32) // stride
    part_size = share(rows, parts, least, 16)
    ranks, finalists, is_parted = ranks + own * pitch, finalists + own * 2 * finalist_pitch, rows > part_size
    if chosen is None:
        start = tl.program_id(1) * part_size
        ranks, size = ranks + start, tl.where(is_parted, tl.minimum(rows - start, part_size), 0)
        finalists += tl.program_id(1) * count
    else:
        ranks, size = tl.where(is_parted, finalists, ranks), rows
        if is_parted:
            size = rows // part_size * count + tl.minimum(rows % part_size, count)
        chosen += (first_token + own) * count
        for first in range(size, count, _STEP):
            tl.store(chosen + first + tl.arange(0, _STEP), -1, first + tl.arange(0, _STEP) < count)

    # With no more than `count`, the mask is empty, and so the ranks need not have been written.
    cut, before = _find_lowest(ranks, size, count), (tl.full([], 0, tl.int32), tl.full([], 0, tl.int32))
    for first in range(0, size, _STEP):
        at = first + tl.arange(0, _STEP)
        values = _read(ranks, at, size)
        places, is_kept, before = _place(values, at < size, cut, before)
        if chosen is None:
            tl.store(finalists + places, values.to(tl.int32, bitcast=True), is_kept)
            tl.store(finalists + finalist_pitch + places, start + at, is_kept)
        else:
            if is_parted:
                at = tl.load(finalists + finalist_pitch + at, is_kept)
            tl.store(chosen + places, at, is_kept)


def keep_best(gpu: Gpu, ranks: Tensor, keys: PagedCache, first_token: int, chosen: Tensor) -> None:
    """Fills `chosen` from `first_token` on. `ranks` has a row for each of those tokens, of a multiple of 16."""
    (tokens, pitch), count = ranks.shape, chosen.shape[1]
    least = 16 * blocks_of(max(_STEP.value, 4 * count), 16)
    # With the root for their number, a part is as long as the list of finalists.
    parts = max(1, min(math.isqrt(pitch // count), blocks_of(pitch, least), 4 * gpu.processors // tokens))
    finalists = ranks.new_empty(tokens, 2, 16 * blocks_of(parts * count, 16))
    numbers = (
        keys.block_tables.seq_lens,
        pitch,
        finalists.shape[2],
        first_token,
        parts,
        keys.compress_ratio,
        count,
        least,
    )
    launch(_keep, (tokens, parts if parts > 1 else 0), ranks, finalists, None, *numbers, warps=_WARPS)
    launch(_keep, (tokens,), ranks, finalists, chosen, *numbers, warps=_WARPS)
