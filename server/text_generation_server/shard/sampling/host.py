"""The host sampler, which samples one row at a time on the CPU."""

import math
from collections.abc import Sequence

import numpy as np

from text_generation_kernels.sampling import MAX_SCORE, HostSamplingOps
from text_generation_server.shard.logits import Logits
from text_generation_server.shard.sampling.base import Sampler, SamplerInput, SamplerTask, Scores
from text_generation_server.shard.sampling.filters import apply_filters, logsumexp, top_k_ids
from text_generation_server.shard.sampling.noise import noise_key, random_sample
from text_generation_server.shard.sampling.params import LogprobsMode
from text_generation_server.shard.sampling.penalties import HostPenalties
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.step import Token, TopLogprob

_NUMPY_OPS = HostSamplingOps(argmax=lambda scores: int(scores.argmax()), sample=random_sample)


class HostSampler(Sampler):
    """Samples in NumPy. A back end may supply native `ops` for argmax and the random draw, with the same results."""

    samples_unverified_drafts = False

    def __init__(self, vocab_size: int, ops: HostSamplingOps | None = None) -> None:
        self._vocab_size = vocab_size
        self._ops = ops or _NUMPY_OPS
        self._penalties: dict[SequenceState, HostPenalties] = {}

    def add_sequence(self, sequence: SequenceState) -> None:
        if sequence.params.has_penalties or sequence.params.logit_bias:
            self._penalties[sequence] = HostPenalties(sequence, self._vocab_size)

    def remove_sequence(self, sequence: SequenceState) -> None:
        self._penalties.pop(sequence, None)

    def sample(self, logits: Logits, inputs: Sequence[SamplerInput]) -> list[Token | None]:
        rows = logits.on_host()
        return [self._sample_row(rows[sampler_input.row], sampler_input) for sampler_input in inputs]

    def _sample_row(self, logits: Scores, sampler_input: SamplerInput) -> Token | None:
        _, sequence, position, task, _ = sampler_input
        params = sequence.params
        # argmax picks a NaN if there is one, so this checks the whole row.
        best = self._ops.argmax(logits)
        if not math.isfinite(logits[best]):
            return None
        if task is SamplerTask.CHECK:
            return Token(best)
        if task is SamplerTask.SCORE:
            return with_logprobs(sequence.tokens[position], logits, params.top_logprobs)
        token, scores = self._choose(logits, sampler_input)
        if task is SamplerTask.DRAFT or params.logprobs is LogprobsMode.NONE:
            return Token(token)
        return with_logprobs(token, logits if params.logprobs is LogprobsMode.RAW else scores, params.top_logprobs)

    # Extreme parameters overflow to infinities, which are clipped or filtered out.
    @np.errstate(over="ignore", under="ignore")
    def _choose(self, logits: Scores, sampler_input: SamplerInput) -> tuple[int, Scores]:
        """Returns the token, and the scores that it was chosen from."""
        _, sequence, position, _, allowed = sampler_input
        params = sequence.params
        penalties = self._penalties.get(sequence)
        scores = penalties.apply(logits, position) if penalties else logits
        if allowed is not None:
            scores = np.where(allowed, scores.clip(min=-MAX_SCORE), -np.inf)
        if not params.temperature:
            return self._ops.argmax(scores), scores
        key = noise_key(params.seed, position)
        if params.has_filters or params.logprobs is LogprobsMode.PROCESSED:
            scores = apply_filters((scores - scores.max()) / np.float32(params.temperature), params)
            return self._ops.sample(scores, 1, key), scores
        # Nothing else needs the scaled scores, so the draw divides by the temperature itself, in fewer passes.
        return self._ops.sample(scores, params.temperature, key), scores


@np.errstate(over="ignore", under="ignore")
def with_logprobs(token: int, scores: Scores, num_top: int) -> Token:
    """Returns `token` with its log-probability under softmax(scores), and those of the `num_top` likeliest tokens."""
    top_ids = top_k_ids(scores, num_top)
    ranked_ids = top_ids[np.argsort(-scores[top_ids], kind="stable")].tolist()
    shifted = scores - scores.max()
    logprobs = (shifted[[token, *ranked_ids]] - logsumexp(shifted)).clip(min=-MAX_SCORE).tolist()
    return Token(token, logprobs[0], list(map(TopLogprob, ranked_ids, logprobs[1:])))
