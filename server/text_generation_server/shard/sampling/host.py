"""From a row of logits to a token. Nothing here sorts the vocabulary, or depends on the rest of the batch."""

import hashlib
import math
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from text_generation_kernels.sampling import MAX_SCORE, SAMPLE_GROUP_SIZE, HostSamplingOps
from text_generation_server.shard import shard_pb2 as pb

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]
Mask = NDArray[np.bool_]

_BUCKETS = 1024


class Sampler:
    """One sequence's sampling, in the order that `Sampling` in shard.proto gives."""

    def __init__(
        self,
        settings: pb.SamplingParams,
        vocab_size: int,
        prompt: Sequence[int],
        output: Sequence[int],
        choices: HostSamplingOps | None = None,
    ) -> None:
        self._settings, self._choices = settings, choices or HostSamplingOps(best_in_numpy, draw_in_numpy)
        self._filters = _filters(settings)
        # Otherwise the draw divides by the temperature itself, in fewer passes.
        self._needs_scores = settings.logprobs == pb.LOGPROBS_PROCESSED or any(self._filters)
        self._bias = np.array(list(settings.logit_bias), np.intp), np.array(list(settings.logit_bias.values()))
        self._counts = None
        if has_penalties(settings):
            ids = (np.array(part, np.intp) for part in ([*prompt, *output], output))
            # How often each id occurs in the whole sequence, and in its output.
            self._counts = np.stack([np.bincount(part, minlength=vocab_size) for part in ids]).astype(np.int32)

    def can_use(self, logits: Floats) -> bool:
        """Not if one is NaN or +inf, or all are -inf."""
        return math.isfinite(logits[self._choices.argmax(logits)])

    def sample(self, logits: Floats, position: int, allowed: Mask | None = None) -> pb.Token:
        """Chooses the token at `position`, and counts it as part of the output."""
        settings = self._settings
        token, scores = self.choose(logits, position, allowed)
        if self._counts is not None:
            self._counts[:, token] += 1
        if settings.logprobs == pb.LOGPROBS_NONE:
            return pb.Token(id=token)
        return report(logits if settings.logprobs == pb.LOGPROBS_RAW else scores, token, settings.top_logprobs)

    # Extreme settings overflow to infinities, which are clipped or drop out.
    @np.errstate(over="ignore", under="ignore")
    def choose(self, logits: Floats, position: int, allowed: Mask | None = None) -> tuple[int, Floats]:
        """The token, and the scores that it was chosen from."""
        settings = self._settings
        scores = self._penalize(logits, position)
        if allowed is not None:
            scores = np.where(allowed, scores.clip(min=-MAX_SCORE), -np.inf)
        if not (temperature := settings.temperature):
            return self._choices.argmax(scores), scores
        if self._needs_scores:
            scores, temperature = self._filter((scores - scores.max()) / np.float32(temperature)), 1
        return self._choices.sample(scores, temperature, _key(settings.seed, position)), scores

    def _penalize(self, logits: Floats, length: int) -> Floats:
        settings = self._settings
        if self._counts is None and not settings.logit_bias:
            return logits
        scores = logits.copy()
        scores[self._bias[0]] += self._bias[1]
        if self._counts is not None:
            (seen,) = np.nonzero(self._counts[0] > 0)
            values, (everywhere, in_output) = scores[seen].astype(np.float64), self._counts[:, seen]
            if penalty := settings.repetition_penalty:
                values = np.where(values > 0, values / penalty, values * penalty)
            values -= settings.relative_frequency_penalty * everywhere / length
            values -= settings.frequency_penalty * in_output + settings.presence_penalty * (in_output > 0)
            scores[seen] = values.clip(-MAX_SCORE, MAX_SCORE)
        return scores

    def _filter(self, scores: Floats) -> Floats:
        """Sets the scores that a filter removes to -inf. The best one is 0 on the way in, and on the way out."""
        top_k, top_p, typical_p, min_p = self._filters
        if not any(self._filters):
            return scores
        ids = _best(scores, top_k or len(scores))
        if top_p:
            ids = ids[_first_to_reach(top_p, -scores[ids], np.exp(scores[ids]))]
        if typical_p:
            logprobs = scores[ids] - _log_total(scores[ids])
            probabilities = np.exp(logprobs)
            ids = ids[_first_to_reach(typical_p, np.abs(logprobs - (probabilities * logprobs).sum()), probabilities)]
        kept = scores[ids] - scores[ids].max()
        if min_p:
            kept[kept < np.log(min_p)] = -np.inf
        filtered = np.full_like(scores, -np.inf)
        filtered[ids] = kept
        return filtered


def _filters(settings: pb.SamplingParams) -> tuple[int, float, float, float]:
    """Each is zero if it is off."""
    top_p, typical_p = (value if value < 1 else 0 for value in (settings.top_p, settings.typical_p))
    return settings.top_k, top_p, typical_p, settings.min_p


def has_penalties(settings: pb.SamplingParams) -> bool:
    subtracted = settings.relative_frequency_penalty, settings.frequency_penalty, settings.presence_penalty
    return settings.repetition_penalty not in (0, 1) or any(subtracted)


@np.errstate(over="ignore", under="ignore")
def report(scores: Floats, token: int, top: int) -> pb.Token:
    """A token's log-probability under softmax(`scores`), and the `top` likeliest tokens'."""
    best = _best(scores, top)
    ids = [token, *best[np.argsort(-scores[best], kind="stable")].tolist()]
    shifted = scores - scores.max()
    own, *others = (shifted[ids] - _log_total(shifted)).clip(min=-MAX_SCORE).tolist()
    candidates = [pb.Candidate(id=id, logprob=logprob) for id, logprob in zip(ids[1:], others, strict=True)]
    return pb.Token(id=token, logprob=own, top=candidates)


def _log_total(scores: Floats) -> np.float32:
    total: np.float32 = np.log(np.exp(scores).sum())
    return total


def _best(scores: Floats, count: int) -> Ids:
    """The ids of the `count` best finite scores. Of equals the lowest ids win, as they do in greedy decoding."""
    if not count:
        return np.empty(0, np.intp)
    least = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    (above,) = np.nonzero(scores > least)
    if least == -np.inf:
        return above
    return np.concatenate([above, np.flatnonzero(scores == least)[: count - len(above)]])


def _first_to_reach(share: float, keys: Floats, weights: Floats) -> Ids:
    """The fewest items, taken by ascending key, that have `share` of the weight.

    A histogram of the keys finds the bucket where the share is reached, and only that bucket is sorted.
    """
    buckets = (keys / (keys.max() or 1) * _BUCKETS).astype(np.intp)
    reached = np.bincount(buckets, weights).cumsum()
    wanted = share * reached[-1]
    last = reached.searchsorted(wanted)
    (edge,) = np.nonzero(buckets == last)
    edge = edge[np.argsort(keys[edge], kind="stable")]
    within = weights[edge].cumsum(dtype=np.float64) + (reached[last - 1] if last else 0)
    return np.concatenate([np.flatnonzero(buckets < last), edge[: within.searchsorted(wanted) + 1]])


def best_in_numpy(scores: Floats) -> int:
    return int(scores.argmax())


def draw_in_numpy(scores: Floats, temperature: float, key: bytes) -> int:
    """Picks an index from softmax(`scores` / `temperature`): a group of them, then one in the group.

    Each pick is a race between exponential clocks. Unlike a search of the cumulative sum, it is seldom changed by
    rounding in the weights, so a seed gives the same text however the prompt was chunked or cached.
    """
    weights = np.exp((scores - scores.max()) / np.float32(temperature))
    totals = np.add.reduceat(weights, np.arange(0, len(weights), SAMPLE_GROUP_SIZE))
    times = _times(key, len(scores))
    first = SAMPLE_GROUP_SIZE * int((totals / times[SAMPLE_GROUP_SIZE:]).argmax())
    group = weights[first : first + SAMPLE_GROUP_SIZE]
    return first + int((group / times[: len(group)]).argmax())


def clocks(seed: int, position: int, vocab_size: int) -> NDArray[np.float64]:
    """Exponential variates: one for each place in a group, then one for each group."""
    return _times(_key(seed, position), vocab_size)


def _key(seed: int, position: int) -> bytes:
    return struct.pack("<QQ", seed, position)


def _times(key: bytes, vocab_size: int) -> NDArray[np.float64]:
    # A hash is a generator that takes no time to set up.
    noise = hashlib.shake_128(key).digest(4 * (SAMPLE_GROUP_SIZE - vocab_size // -SAMPLE_GROUP_SIZE))
    times: NDArray[np.float64] = -np.log((np.frombuffer(noise, "<u4") + 0.5) / 2**32)
    return times
