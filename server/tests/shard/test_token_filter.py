"""The masks of `allowed_token_ids` and `bad_words`, alone and beside `min_tokens`."""

import random

import numpy as np

from text_generation_server.shard.sampling.params import SamplingParams
from text_generation_server.shard.sequence import SequenceState
from text_generation_server.shard.structured_output.masks import TokenConstraint
from text_generation_server.shard.structured_output.token_filter import TokenFilter

VOCAB_SIZE = 4
EOS = 0


def test_a_token_is_banned_if_it_is_not_allowed_or_would_complete_a_bad_word():
    rng = random.Random(0)
    for _ in range(300):
        allowed = rng.sample(range(VOCAB_SIZE), rng.randint(0, VOCAB_SIZE))
        words = [rng.choices(range(VOCAB_SIZE), k=rng.randint(1, 3)) for _ in range(rng.randint(0, 4))]
        output = rng.choices(range(VOCAB_SIZE), k=rng.randint(0, 4))
        expected = [
            (token in allowed or not allowed) and all([*output, token][-len(word) :] != word for word in words)
            for token in range(VOCAB_SIZE)
        ]
        token_filter = TokenFilter(SamplingParams(allowed_token_ids=allowed, bad_words=words), VOCAB_SIZE)
        assert token_filter.mask_after(output).tolist() == expected


def test_the_end_needs_both_the_filter_and_min_tokens_and_a_resumed_output_counts():
    def allowed_after(output, allowed):
        params = SamplingParams(allowed_token_ids=allowed, bad_words=[[1, 2]], min_tokens=1, end_token_ids=[EOS])
        constraint = TokenConstraint(SequenceState([1, *output], 1, params), VOCAB_SIZE, False, None)
        return np.flatnonzero(constraint.allowed_tokens()).tolist()

    assert allowed_after([], [EOS, 1, 2]) == [1, 2]
    assert allowed_after([1], [EOS, 1, 2]) == [EOS, 1]
    assert allowed_after([2], [1, 2]) == [1, 2]
