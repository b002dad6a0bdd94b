"""The logit bias and the repetition, frequency and presence penalties in NumPy."""

import numpy as np

from text_generation_kernels.sampling import MAX_SCORE
from text_generation_server.shard.sampling.base import Scores
from text_generation_server.shard.sequence import SequenceState


class HostPenalties:
    """One sequence's logit bias, and the token counts that its penalties need."""

    def __init__(self, sequence: SequenceState, vocab_size: int) -> None:
        self._sequence = sequence
        bias = sequence.params.logit_bias
        self._bias_ids = np.array(list(bias), np.intp)
        self._bias_values = np.array(list(bias.values()))
        # How often each id occurs in the whole sequence, and in its output alone.
        size = vocab_size if sequence.params.has_penalties else 0
        self._counts = np.zeros(size, np.int32)
        self._output_counts = np.zeros(size, np.int32)
        self._num_counted = 0

    def apply(self, logits: Scores, position: int) -> Scores:
        """Returns a copy of `logits` with the bias and the penalties applied."""
        params = self._sequence.params
        scores = logits.copy()
        scores[self._bias_ids] += self._bias_values
        if not params.has_penalties:
            return scores
        self._count_new_tokens()
        seen = np.flatnonzero(self._counts > 0)
        values = scores[seen].astype(np.float64)
        if penalty := params.repetition_penalty:
            values = np.where(values > 0, values / penalty, values * penalty)
        values -= params.relative_frequency_penalty * self._counts[seen] / position
        output_counts = self._output_counts[seen]
        values -= params.frequency_penalty * output_counts + params.presence_penalty * (output_counts > 0)
        scores[seen] = values.clip(-MAX_SCORE, MAX_SCORE)
        return scores

    def _count_new_tokens(self) -> None:
        tokens = self._sequence.tokens
        first_output = max(self._num_counted, self._sequence.prompt_length)
        np.add.at(self._counts, np.array(tokens[self._num_counted :], np.intp), np.int32(1))
        np.add.at(self._output_counts, np.array(tokens[first_output:], np.intp), np.int32(1))
        self._num_counted = len(tokens)
