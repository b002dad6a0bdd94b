"""The top-k, top-p, typical-p and min-p filters in NumPy. None of them sorts the vocabulary."""

import numpy as np
from numpy.typing import NDArray

from text_generation_server.shard.sampling.base import Scores
from text_generation_server.shard.sampling.params import SamplingParams

Indices = NDArray[np.intp]

_NUM_BUCKETS = 1024


def apply_filters(scores: Scores, params: SamplingParams) -> Scores:
    """Sets the scores that a filter removes to -inf. The best score must be 0, and the best that remains is too."""
    if not params.has_filters:
        return scores
    ids = top_k_ids(scores, params.top_k or len(scores))
    if 0 < params.top_p < 1:
        ids = ids[_smallest_set(params.top_p, keys=-scores[ids], weights=np.exp(scores[ids]))]
    if 0 < params.typical_p < 1:
        logprobs = scores[ids] - logsumexp(scores[ids])
        probabilities = np.exp(logprobs)
        entropy = -(probabilities * logprobs).sum()
        ids = ids[_smallest_set(params.typical_p, keys=np.abs(logprobs + entropy), weights=probabilities)]
    kept = scores[ids] - scores[ids].max()
    if params.min_p:
        kept[kept < np.log(params.min_p)] = -np.inf
    filtered = np.full_like(scores, -np.inf)
    filtered[ids] = kept
    return filtered


def top_k_ids(scores: Scores, k: int) -> Indices:
    """Returns the ids of the k best finite scores, unsorted. A tie goes to the lowest id, as in greedy decoding."""
    if not k:
        return np.empty(0, np.intp)
    threshold = np.partition(scores, -k)[-k] if k < len(scores) else -np.inf
    above = np.flatnonzero(scores > threshold)
    if threshold == -np.inf:
        return above
    tied = np.flatnonzero(scores == threshold)
    return np.concatenate([above, tied[: k - len(above)]])


def logsumexp(scores: Scores) -> np.float32:
    """Returns log Σ exp(scores), for scores whose maximum has been subtracted."""
    total: np.float32 = np.log(np.exp(scores).sum())
    return total


def _smallest_set(fraction: float, keys: Scores, weights: Scores) -> Indices:
    """Returns the fewest items, taken by ascending key, that hold `fraction` of the total weight.

    A histogram of the keys finds the bucket in which the fraction is reached, and only that bucket is sorted.
    """
    buckets = (keys / (keys.max() or 1) * _NUM_BUCKETS).astype(np.intp)
    cumulative = np.bincount(buckets, weights).cumsum()
    target = fraction * cumulative[-1]
    last_bucket = cumulative.searchsorted(target)
    weight_before = cumulative[last_bucket - 1] if last_bucket else 0

    boundary = np.flatnonzero(buckets == last_bucket)
    boundary = boundary[np.argsort(keys[boundary], kind="stable")]
    boundary_cumulative = weights[boundary].cumsum(dtype=np.float64) + weight_before
    num_taken = boundary_cumulative.searchsorted(target) + 1
    return np.concatenate([np.flatnonzero(buckets < last_bucket), boundary[:num_taken]])
