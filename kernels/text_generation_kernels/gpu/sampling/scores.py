"""Scans over one row of scores, for the sampling kernel: argmax, softmax sums, filters and the draw. None sorts.

A program has a row to itself, and keeps it in global memory. So a scan that writes ends with a barrier.
"""

import triton.language as tl

from text_generation_kernels import sampling
from text_generation_kernels.gpu.launch import jit

# A program scans this many scores at a time.
BLOCK = tl.constexpr(4096)
MAX_SCORE = tl.constexpr(sampling.MAX_SCORE)
INFINITY = tl.constexpr(float("inf"))

_GROUP_SIZE = tl.constexpr(sampling.SAMPLE_GROUP_SIZE)
# The bits of the largest finite float32.
_MAX_FINITE_BITS = tl.constexpr(0x7F7FFFFF)


@jit()
def load_scores(scores_ptr: tl.tensor, ids: tl.tensor, vocab_size: tl.tensor) -> tl.tensor:
    return tl.load(scores_ptr + ids, ids < vocab_size, other=-INFINITY).to(tl.float32)


@jit()
def next_best(
    scores_ptr: tl.tensor, vocab_size: tl.tensor, last_score: tl.tensor, last_id: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the score and id of the token that ranks just after `last_id`. Of equal scores, the lower id is first."""
    best = tl.full([BLOCK], -INFINITY, tl.float32)
    best_ids = tl.full([BLOCK], 0, tl.int32)
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        scores = load_scores(scores_ptr, ids, vocab_size)
        scores = tl.where(scores == scores, scores, INFINITY)
        ranks_after_last = (scores < last_score) | ((scores == last_score) & (ids > last_id))
        is_better = (scores > best) & ranks_after_last
        best = tl.where(is_better, scores, best)
        best_ids = tl.where(is_better, ids, best_ids)
    max_score = tl.max(best)
    return max_score, tl.min(tl.where(best == max_score, best_ids, vocab_size))


@jit()
def max_and_argmax(scores_ptr: tl.tensor, vocab_size: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest score and its lowest id. NaN counts as infinity."""
    max_score, best_id = next_best(scores_ptr, vocab_size, INFINITY, -1)
    return max_score, best_id


@jit()
def softmax_sums(scores_ptr: tl.tensor, vocab_size: tl.tensor, max_score: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """With x = score − `max_score`, returns Σ exp(x) and the mean of x under the softmax, Σ x exp(x) / Σ exp(x)."""
    sums = tl.full([BLOCK], 0, tl.float32)
    weighted_sums = tl.full([BLOCK], 0, tl.float32)
    for start in range(0, vocab_size, BLOCK):
        x = tl.maximum(load_scores(scores_ptr, start + tl.arange(0, BLOCK), vocab_size) - max_score, -MAX_SCORE)
        sums += tl.exp(x)
        weighted_sums += tl.exp(x) * x
    sum_exp = tl.sum(sums)
    return sum_exp, tl.sum(weighted_sums) / sum_exp


@jit()
def _distances_and_masses(scores: tl.tensor, center: tl.tensor, by_count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the bits of |score − center|, which are ordered as the distances are, and each token's mass."""
    distances = tl.abs(scores - center).to(tl.int32, bitcast=True)
    masses = tl.exp(tl.where(by_count > 0, 0.0, scores))
    return distances, tl.where(distances > _MAX_FINITE_BITS, 0.0, masses)


@jit()
def keep_nearest(
    scores_ptr: tl.tensor, vocab_size: tl.tensor, center: tl.tensor, target_mass: tl.tensor, by_count: tl.tensor
) -> None:
    """Keeps the fewest scores nearest to `center` whose mass reaches `target_mass`, and sets the others to -inf.

    A token's mass is 1 if `by_count` is positive, and otherwise exp(score). With `center` at the highest score, those
    are top-k and top-p. With `center` at the mean score, the second is typical sampling.
    """
    # Bisect for the distance at which to cut. The bounds snap to distances that occur, so a few scans suffice.
    low = tl.full([], 0, tl.int32)
    high = tl.full([], _MAX_FINITE_BITS, tl.int32)
    nearer_mass = tl.full([], 0, tl.float32)
    while low < high:
        middle = low + (high - low) // 2
        sums = tl.full([BLOCK], 0, tl.float32)
        farthest_inside = tl.full([BLOCK], 0, tl.int32)
        nearest_outside = tl.full([BLOCK], _MAX_FINITE_BITS, tl.int32)
        for start in range(0, vocab_size, BLOCK):
            scores = load_scores(scores_ptr, start + tl.arange(0, BLOCK), vocab_size)
            distances, masses = _distances_and_masses(scores, center, by_count)
            is_inside = distances <= middle
            sums += tl.where(is_inside, masses, 0.0)
            farthest_inside = tl.where(is_inside, tl.maximum(farthest_inside, distances), farthest_inside)
            nearest_outside = tl.where(is_inside, nearest_outside, tl.minimum(nearest_outside, distances))
        inside_mass = tl.sum(sums)
        if inside_mass >= target_mass:
            high = tl.max(farthest_inside)
        else:
            low = tl.minimum(tl.min(nearest_outside), high)
            nearer_mass = inside_mass

    # Tokens at exactly that distance are kept in the order of their ids, until the mass is reached.
    for start in range(0, vocab_size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        distances, masses = _distances_and_masses(load_scores(scores_ptr, ids, vocab_size), center, by_count)
        tied_masses = tl.where(distances == high, masses, 0.0)
        mass_before = nearer_mass + (tl.cumsum(tied_masses, 0) - tied_masses)
        is_kept = (distances < high) | ((distances == high) & (mass_before < target_mass))
        nearer_mass += tl.sum(tied_masses)
        tl.store(scores_ptr + ids, -INFINITY, (ids < vocab_size) & ~is_kept)
    tl.debug_barrier()


@jit()
def draw_with_min_p(
    scores_ptr: tl.tensor, vocab_size: tl.tensor, max_score: tl.tensor, log_min_p: tl.tensor, noise_ptr: tl.tensor
) -> tl.tensor:
    """Applies the min-p filter to the scores, and draws a token from their softmax.

    It uses the Gumbel-max trick in its exponential form, argmax(probability / noise): first over groups of tokens, and
    then within the winning group. `noise_ptr` has a variate for each place in a group, then one for each group.
    """
    members = tl.arange(0, _GROUP_SIZE)
    best_ratio = tl.full([], -1, tl.float32)
    best_group = tl.full([], 0, tl.int32)
    for start in range(0, vocab_size, BLOCK):
        groups = start // _GROUP_SIZE + tl.arange(0, BLOCK // _GROUP_SIZE)
        ids = groups[:, None] * _GROUP_SIZE + members[None, :]
        scores = load_scores(scores_ptr, ids, vocab_size) - max_score
        tl.store(scores_ptr + ids, -INFINITY, (ids < vocab_size) & (scores < log_min_p))
        group_masses = tl.sum(tl.where(scores < log_min_p, 0.0, tl.exp(scores)), 1)
        group_noise = tl.load(noise_ptr + _GROUP_SIZE + groups, groups * _GROUP_SIZE < vocab_size, other=1.0)
        ratio, index = tl.max(group_masses / group_noise, 0, return_indices=True)
        best_group = tl.where(ratio > best_ratio, start // _GROUP_SIZE + index, best_group)
        best_ratio = tl.maximum(best_ratio, ratio)
    tl.debug_barrier()
    masses = tl.exp(load_scores(scores_ptr, best_group * _GROUP_SIZE + members, vocab_size) - max_score)
    return best_group * _GROUP_SIZE + tl.argmax(masses / tl.load(noise_ptr + members), 0)
