"""Passes over one row of scores, for the sampling kernel. Nothing here sorts.

A program has a row to itself and keeps it in global memory, so a pass that writes ends with a barrier.
"""

import triton.language as tl

from text_generation_kernels import sampling
from text_generation_kernels.gpu.device import jit

STEP = tl.constexpr(4096)
MAX_SCORE = tl.constexpr(sampling.MAX_SCORE)
INFINITY = tl.constexpr(float("inf"))

_GROUP = tl.constexpr(sampling.SAMPLE_GROUP_SIZE)
# The bits of the largest finite float32.
_LAST_KEY = tl.constexpr(0x7F7FFFFF)


@jit()
def read(scores: tl.tensor, ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    return tl.load(scores + ids, ids < size, other=-INFINITY).to(tl.float32)


@jit()
def next_best(scores: tl.tensor, size: tl.tensor, last: tl.tensor, last_id: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The score that ranks after `last` at `last_id`, and its id. NaN counts as infinity."""
    best, best_ids = tl.full([STEP], -INFINITY, tl.float32), tl.full([STEP], 0, tl.int32)
    for first in range(0, size, STEP):
        ids = first + tl.arange(0, STEP)
        values = read(scores, ids, size)
        values = tl.where(values == values, values, INFINITY)
        is_better = (values > best) & ((values < last) | ((values == last) & (ids > last_id)))
        best, best_ids = tl.where(is_better, values, best), tl.where(is_better, ids, best_ids)
    peak = tl.max(best)
    return peak, tl.min(tl.where(best == peak, best_ids, size))


@jit()
def weigh(scores: tl.tensor, size: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum of exp(score - `peak`), and the mean of score - `peak` under those weights."""
    weights, moments = tl.full([STEP], 0, tl.float32), tl.full([STEP], 0, tl.float32)
    for first in range(0, size, STEP):
        values = tl.maximum(read(scores, first + tl.arange(0, STEP), size) - peak, -MAX_SCORE)
        weights += tl.exp(values)
        moments += tl.exp(values) * values
    total = tl.sum(weights)
    return total, tl.sum(moments) / total


@jit()
def _keys_and_weights(values: tl.tensor, centre: tl.tensor, by_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Floats that are not negative rank as their bits do."""
    keys = tl.abs(values - centre).to(tl.int32, bitcast=True)
    return keys, tl.where(keys > _LAST_KEY, 0.0, tl.exp(tl.where(by_count > 0, 0.0, values)))


@jit()
def keep_nearest(scores: tl.tensor, size: tl.tensor, centre: tl.tensor, wanted: tl.tensor, by_count: tl.tensor) -> None:
    """Keeps the fewest scores nearest to `centre` that weigh `wanted`, each weighing 1 or its exponential.

    The farthest distance is found by bisection. Its bounds snap to distances that occur, so a few passes do.
    """
    low, high, nearer = tl.full([], 0, tl.int32), tl.full([], _LAST_KEY, tl.int32), tl.full([], 0, tl.float32)
    while low < high:
        middle = low + (high - low) // 2
        sums = tl.full([STEP], 0, tl.float32)
        below, above = tl.full([STEP], 0, tl.int32), tl.full([STEP], _LAST_KEY, tl.int32)
        for first in range(0, size, STEP):
            keys, weights = _keys_and_weights(read(scores, first + tl.arange(0, STEP), size), centre, by_count)
            sums += tl.where(keys <= middle, weights, 0.0)
            below = tl.where(keys <= middle, tl.maximum(below, keys), below)
            above = tl.where(keys <= middle, above, tl.minimum(above, keys))
        reached = tl.sum(sums)
        if reached >= wanted:
            high = tl.max(below)
        else:
            low, nearer = tl.minimum(tl.min(above), high), reached
    for first in range(0, size, STEP):
        ids = first + tl.arange(0, STEP)
        keys, weights = _keys_and_weights(read(scores, ids, size), centre, by_count)
        ties = tl.where(keys == high, weights, 0.0)
        is_kept = (keys < high) | ((keys == high) & (nearer + (tl.cumsum(ties, 0) - ties) < wanted))
        nearer += tl.sum(ties)
        tl.store(scores + ids, -INFINITY, (ids < size) & ~is_kept)
    tl.debug_barrier()


@jit()
def race(scores: tl.tensor, size: tl.tensor, peak: tl.tensor, floor: tl.tensor, clocks: tl.tensor) -> tl.tensor:
    """Removes the scores that are below `peak` + `floor`, and draws from the others."""
    members, best, group = tl.arange(0, _GROUP), tl.full([], -1, tl.float32), tl.full([], 0, tl.int32)
    for first in range(0, size, STEP):
        groups = first // _GROUP + tl.arange(0, STEP // _GROUP)
        ids = groups[:, None] * _GROUP + members[None, :]
        values = read(scores, ids, size) - peak
        tl.store(scores + ids, -INFINITY, (ids < size) & (values < floor))
        totals = tl.sum(tl.where(values < floor, 0.0, tl.exp(values)), 1)
        ratios = totals / tl.load(clocks + _GROUP + groups, groups * _GROUP < size, other=1.0)
        ratio, place = tl.max(ratios, 0, return_indices=True)
        best, group = tl.maximum(best, ratio), tl.where(ratio > best, first // _GROUP + place, group)
    tl.debug_barrier()
    weights = tl.exp(read(scores, group * _GROUP + members, size) - peak)
    return group * _GROUP + tl.argmax(weights / tl.load(clocks + members), 0)
